"""Follows a training batch through the script, to find what would change if each rank had only a part of it."""
