"""The files of a run directory, which docs/run-directory.md describes."""
