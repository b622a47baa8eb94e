"""The config, the train state and the pure steps. Nothing here writes a file."""
