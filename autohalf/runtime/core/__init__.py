"""The runtime's state, its record of refusals, and all that it does to torch itself."""
