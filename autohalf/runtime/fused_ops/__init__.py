"""Attention, norms and the loss, each as one kernel."""
