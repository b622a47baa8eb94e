"""A run's copy in another store: its layout, keeping it up to date, and fetching it."""
