"""Source in, edits and notes out. Runs none of the user's code, and imports neither torch nor autohalf."""

from .analysis import Analysis
from .analysis.project import ImportLinks
from .catalog import RULES
from .engine import Rewrite, analyse, rewrite
from .findings import Note, Options, Rule
from .plain import rewrite_plainly
from .undo.restoring import restore
from .verify import RewriteError

__all__ = [
    "RULES",
    "Analysis",
    "ImportLinks",
    "Note",
    "Options",
    "Rewrite",
    "RewriteError",
    "Rule",
    "analyse",
    "restore",
    "rewrite",
    "rewrite_plainly",
]
