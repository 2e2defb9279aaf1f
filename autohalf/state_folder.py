"""`.autohalf/`, where the tool keeps what it makes."""

import itertools
import time
from pathlib import Path

NAME = ".autohalf"


def new_entry(kind: str) -> Path:
    """A fresh folder `.autohalf/KIND/TIME`, which no other run can be given too."""
    parent = Path.cwd() / NAME / kind
    parent.mkdir(parents=True, exist_ok=True)
    if not (ignore := parent.parent / ".gitignore").exists():
        ignore.write_text("*\n")
    stamp = time.strftime("%Y%m%d-%H%M%S")
    for count in itertools.count(1):
        try:
            (entry := parent / (stamp if count == 1 else f"{stamp}-{count}")).mkdir()
        except FileExistsError:
            continue
        return entry
    raise AssertionError
