"""What `--ddp` adds to a script."""
