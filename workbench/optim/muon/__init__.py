"""Sharded Muon: a placement plan, its execution, and the optax transformation around them."""
