"""Shows a study in a terminal and as a page."""
