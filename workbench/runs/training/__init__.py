"""Turns a task into programs on one mesh. Nothing here writes a file."""
