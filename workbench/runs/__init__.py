"""Trains any task in a run directory, and pauses, resizes, forks and mirrors it."""
