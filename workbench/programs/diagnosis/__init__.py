"""Finding the mistakes in a sharded program, and trying their fixes."""
