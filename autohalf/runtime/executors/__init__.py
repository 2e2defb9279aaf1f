"""The ways to run a region faster than eagerly."""
