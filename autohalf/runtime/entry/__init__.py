"""Where a converted script enters the runtime."""
