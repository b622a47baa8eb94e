"""Reads and validates groups of settings, from YAML files and dotted overrides."""
