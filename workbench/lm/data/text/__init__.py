"""Documents, the tokenizers that encode them, and the cache of their tokens."""
