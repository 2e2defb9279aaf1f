"""`--plain`: the rules' stock PyTorch forms, under the same names. Their edits are final, and are not taken back."""

from .engine import RULE_NAMES, rewrite_plainly

__all__ = ["RULE_NAMES", "rewrite_plainly"]
