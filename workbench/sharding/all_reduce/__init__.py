"""All-reduce algorithms, and their measurement."""
