"""Collectives: reading them out of compiled programs, costing them, and all-reduce algorithms."""
