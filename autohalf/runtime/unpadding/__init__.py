"""Skips the rows of a batch that reach no result, such as padded tokens and the logits of unlabelled ones."""
