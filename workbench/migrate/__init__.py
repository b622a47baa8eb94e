"""Reads what earlier releases stored, as today's format. Only opening a run or its config imports this."""
