"""Runs a trace of pods through the placement engine, to compare policies."""
