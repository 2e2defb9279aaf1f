"""Optimizers that are a Python loop over the parameters, run as multi-tensor ops with their own arithmetic."""
