"""Commands, and how a client sends them to a run's workers."""
