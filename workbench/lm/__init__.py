"""The language model, which is one task: its config, model, data, pretrained weights, exports and estimates."""
