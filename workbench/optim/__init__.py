"""Optimizers that work on whole matrices: sharded Muon, and any optax transformation of one matrix."""
