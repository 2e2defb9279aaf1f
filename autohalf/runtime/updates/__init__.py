"""CUDA graphs for a whole update: forward and backward passes, with the optimizers' steps between them."""
