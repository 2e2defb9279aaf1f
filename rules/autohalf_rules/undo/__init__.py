"""The way back from converted source. It goes by the text alone, so it works wherever the user has moved our calls."""
