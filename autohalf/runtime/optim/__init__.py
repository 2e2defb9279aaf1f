"""Fused optimizer steps and clipping."""
