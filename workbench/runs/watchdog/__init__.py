"""Noticing a step that hangs, and getting out of it."""
