"""The rules that run several ops as one kernel."""
