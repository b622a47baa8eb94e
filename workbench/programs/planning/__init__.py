"""Finds a good sharding for anyone's program, from the names of its dimensions."""
