"""Matplotlib figures and ipywidgets panels."""
