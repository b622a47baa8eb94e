"""Causal attention, in the form that suits the chip and the row."""
