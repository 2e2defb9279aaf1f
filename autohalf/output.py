"""The diff on standard output, and everything else on standard error."""

import dataclasses
import json
import os
import re
import shlex
import sys
from collections.abc import Sequence
from typing import Any

from autohalf_rules import Note

from .diffs import Change, diff_text, unified_diff
from .writing import write_changes

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\u202a-\u202e\u2066-\u2069]")
_COLOURS = (("+++", "1"), ("---", "1"), ("@@", "36"), ("+", "32"), ("-", "31"))


def printable(text: str) -> str:
    """Users' text must not steer the terminal."""
    return _CONTROL.sub(lambda match: ascii(match.group())[1:-1], text)


def say(message: str) -> None:
    print(printable(message), file=sys.stderr)


def deliver(changes: Sequence[Change], notes: Sequence[Note], *, as_json: bool, write: bool, **fields: Any) -> None:
    """Print first: a result that took long to find should survive a failed write."""
    for note in notes:
        say(f"{note.path}:{note.line}: {'+' if note.applied else '-'} {note.rule}: {note.message}")
    if as_json:
        print(
            json.dumps({"diff": diff_text(changes), "notes": list(map(dataclasses.asdict, notes)), **fields}, indent=2)
        )
    else:
        show_diff(diff_text(changes), unified_diff(changes))
    sys.stdout.flush()
    if any(change.name.startswith("../") for change in changes):
        say("The script is outside the current folder, so `git apply` needs --unsafe-paths.")
    if write and changes:
        saved = os.path.relpath(write_changes(changes))
        say(f"Wrote {', '.join(change.name for change in changes)}. To undo: git apply -R {shlex.quote(saved)}")


def show_diff(diff: str, exact: bytes) -> None:
    if not sys.stdout.isatty():
        sys.stdout.buffer.write(exact)
        return
    for line in diff.removesuffix("\n").split("\n") if diff else ():
        colour = next((code for start, code in _COLOURS if line.startswith(start)), None)
        text = printable(line.removesuffix("\r"))
        print(f"\x1b[{colour}m{text}\x1b[0m" if colour and not os.environ.get("NO_COLOR") else text)
