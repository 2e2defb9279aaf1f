"""What a call reads and changes beside its arguments and results."""
