"""Writes the files that repeat something from the source. `python -m generators` runs them all."""
