"""Finds and reads a project's files."""
