"""The language-model task: its loss, data, sampling, pretrained weights and exports."""
