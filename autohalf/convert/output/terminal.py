"""The diff on standard output, and everything else on standard error."""

import collections
import contextlib
import json
import os
import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from typing import Any, TextIO

from autohalf_rules import Note

from .diffs import Change, diff_text, readable_diff, unified_diff
from .writing import signals_deferred, write_changes

MOST_REPEATS = 3
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\u202a-\u202e\u2066-\u2069]")
_COLOURS = (("+++", "1"), ("---", "1"), ("@@", "36"), ("+", "32"), ("-", "31"))


def printable(text: str) -> str:
    """Users' text must not steer the terminal."""
    return _CONTROL.sub(lambda match: ascii(match.group())[1:-1], text)


def say(message: str) -> None:
    with reader_may_leave(sys.stderr):
        print(printable(message), file=sys.stderr)


def replace_closed_streams() -> None:
    """Python gives None for a stream that was closed at the start, and `print` takes that for standard output."""
    sys.stdout = sys.stdout or open(os.devnull, "w")  # noqa: SIM115
    sys.stderr = sys.stderr or open(os.devnull, "w")  # noqa: SIM115


@contextlib.contextmanager
def reader_may_leave(stream: TextIO) -> Iterator[None]:
    """As `head` does. The rest of the output is dropped, and the command goes on to write what it was asked to."""
    try:
        try:
            yield
        finally:
            stream.flush()
    except BrokenPipeError:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())


def deliver(changes: Sequence[Change], notes: Sequence[Note], *, as_json: bool, write: bool, **fields: Any) -> None:
    """Print first: a result that took long to find should survive a failed write."""
    _say_notes(notes)
    with reader_may_leave(sys.stdout):
        if as_json:
            listed = [{name: value for name, value in vars(note).items() if value is not None} for note in notes]
            print(json.dumps({"diff": diff_text(changes), "notes": listed, **fields}, indent=2))
        else:
            show_diff(readable_diff(changes), unified_diff(changes))
    if (notebooks := [change for change in changes if change.cells]) and (as_json or not sys.stdout.isatty()):
        say(readable_diff(notebooks).rstrip("\n"))
    if any(change.name.startswith("../") for change in changes):
        say("The script is outside the current folder, so `git apply` needs --unsafe-paths.")
    if write and changes:
        with signals_deferred():
            saved = os.path.relpath(write_changes(changes))
            say(f"Wrote {', '.join(change.name for change in changes)}. To undo: git apply -R {shlex.quote(saved)}")
        for change in (change for change in changes if change.path.stat().st_nlink > 1):
            say(f"{change.name} has other hard links, which show the new text too.")


def _say_notes(notes: Sequence[Note]) -> None:
    """A reason that holds all over a project is given a few times, and then counted."""
    seen: collections.Counter[tuple] = collections.Counter()
    for note in notes:
        seen[note.rule, note.message] += not note.applied
        if seen[note.rule, note.message] <= MOST_REPEATS:
            place = f"{note.path}:{f'cell {note.cell}:' if note.cell else ''}{note.line}"
            say(f"{place}: {'+' if note.applied else '-'} {note.rule}: {note.message}")
    for (rule, message), count in seen.items():
        if count > MOST_REPEATS:
            say(f"{count - MOST_REPEATS} more places, which --json lists: - {rule}: {message}")


def show_diff(diff: str, exact: bytes) -> None:
    if not sys.stdout.isatty():
        sys.stdout.buffer.write(exact)
        return
    for line in diff.removesuffix("\n").split("\n") if diff else ():
        colour = next((code for start, code in _COLOURS if line.startswith(start)), None)
        text = printable(line.removesuffix("\r"))
        print(f"\x1b[{colour}m{text}\x1b[0m" if colour and not os.environ.get("NO_COLOR") else text)
