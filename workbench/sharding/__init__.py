"""Meshes, logical rules, layouts and reshard plans."""
