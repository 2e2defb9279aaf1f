"""What the commands and the runtime share. It imports neither torch nor libcst."""
