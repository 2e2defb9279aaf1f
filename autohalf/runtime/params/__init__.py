"""Weights, their 16-bit copies, and their gradients."""
