"""Imports libraries once, in the process that trials are forked from, instead of once in each trial."""

import contextlib
import importlib
import json
from pathlib import Path

VARIABLE = "AUTOHALF_TRIAL_PRELOAD"
# Slow to import, and safe before a fork and outside the protection: none touches a GPU, a file or the network.
PRELOADED = (
    "scipy.linalg", "scipy.optimize", "scipy.signal", "scipy.sparse", "scipy.stats", "pandas", "sklearn.metrics",
    "sklearn.model_selection", "sklearn.preprocessing", "networkx", "PIL.Image",
)  # fmt: skip


def preload(description: str) -> None:
    """Those that the original imported, as the job's description names them."""
    with contextlib.suppress(OSError):  # the job has been given up
        wanted = json.loads(Path(description).read_text())["variables"].get(VARIABLE, "").split()
        for name in filter(PRELOADED.__contains__, wanted):
            with contextlib.suppress(Exception):  # the trial then meets the failure itself
                importlib.import_module(name)
