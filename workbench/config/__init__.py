"""A run's config: reading it, its sections, and the user's functions that it names. Nothing here needs JAX."""
