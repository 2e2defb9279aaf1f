"""The checks that a running script makes of itself."""
