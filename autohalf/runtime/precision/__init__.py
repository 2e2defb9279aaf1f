"""Runs a model's forward pass under a recipe's level and lists."""
