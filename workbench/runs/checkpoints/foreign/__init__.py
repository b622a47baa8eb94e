"""Orbax checkpoints that other programs wrote."""
