"""Loader workers, and copies between the host and the GPU that do not wait."""
