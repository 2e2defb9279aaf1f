"""Puts autohalf's kernels into the backward pass of compiled code, where they read a tensor fewer times."""
