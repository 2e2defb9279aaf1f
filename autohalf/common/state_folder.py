"""`.autohalf/`, where the tool keeps what it makes."""

import itertools
import time
from pathlib import Path

NAME = ".autohalf"


def ensure() -> Path:
    (folder := Path.cwd() / NAME).mkdir(exist_ok=True)
    if not (ignore := folder / ".gitignore").exists():
        ignore.write_text("*\n")
    return folder


def new_entry(kind: str) -> Path:
    """A fresh folder `.autohalf/KIND/TIME`, which no other run can be given too."""
    (parent := ensure() / kind).mkdir(exist_ok=True)
    stamp = time.strftime("%Y%m%d-%H%M%S")
    for count in itertools.count(1):
        try:
            (entry := parent / (stamp if count == 1 else f"{stamp}-{count}")).mkdir()
        except FileExistsError:
            continue
        return entry
    raise AssertionError
