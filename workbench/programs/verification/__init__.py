"""Checking that a sharded program gives one device's numbers."""
