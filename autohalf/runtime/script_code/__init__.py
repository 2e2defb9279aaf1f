"""Reads the running script's bytecode. The script may have been edited since it was converted. Imports no torch."""
