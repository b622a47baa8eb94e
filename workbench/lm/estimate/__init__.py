"""Predictions of a train step's memory, traffic and time."""
