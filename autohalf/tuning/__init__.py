"""Runs short trials of a script under different recipes, and picks the fastest that trains the same."""
