"""The one owner of checkpoints: their paths, manifests and pruning, and those that other programs wrote."""
