"""Shows changes as diffs, and writes them."""
