"""Reads anyone's compiled program, and reports its collectives, arithmetic, memory, time and mistakes."""
