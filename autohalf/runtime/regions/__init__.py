"""The unit that fast paths are offered: a block, a model, a model with its loss, or a whole update."""
