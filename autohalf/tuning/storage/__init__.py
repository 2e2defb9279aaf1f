"""Keeps studies in a folder or a database."""
