"""`--plain`: the rules' stock PyTorch forms, under the same names. Their edits are final, and are not taken back."""

from .engine import rewrite_plainly

__all__ = ["rewrite_plainly"]
