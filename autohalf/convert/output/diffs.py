"""Unified diffs over the files' own bytes, as `git apply` takes them."""

import io
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from .line_matching import LineMatcher

_ESCAPES = {ord("\\"): b"\\\\", ord('"'): b'\\"'}


@dataclass(frozen=True)
class Change:
    path: Path
    name: str
    before: bytes
    after: bytes
    encoding: str
    cells: tuple[tuple[int, str, str], ...] = ()  # of a notebook, those that change: number, old and new source


def unified_diff(changes: Iterable[Change]) -> bytes:
    return b"".join(map(_file_diff, changes))


def diff_text(changes: Iterable[Change]) -> str:
    """For JSON and terminals: each file's part in that file's encoding."""
    pieces = []
    for change in changes:
        old, new, body = _file_diff(change).split(b"\n", 2)
        text = body.decode(change.encoding.removesuffix("-sig"), errors="replace")
        pieces += [os.fsdecode(old), "\n", os.fsdecode(new), "\n", text]
    return "".join(pieces)


def readable_diff(changes: Iterable[Change]) -> str:
    """With a notebook's code cell by cell, which is not a patch."""
    parts = []
    for change in changes:
        cells = [
            Change(change.path, f"{change.name}, cell {number}", _as_file(old), _as_file(new), "utf-8")
            for number, old, new in change.cells
        ]
        parts.append(diff_text(cells or [change]))
    return "".join(parts)


def _as_file(source: str) -> bytes:
    return f"{source}\n".encode(errors="replace")


def _file_diff(change: Change) -> bytes:
    before, after = io.BytesIO(change.before).readlines(), io.BytesIO(change.after).readlines()
    lines = [b"--- %b\n" % _header_name(f"a/{change.name}"), b"+++ %b\n" % _header_name(f"b/{change.name}")]
    for hunk in LineMatcher(before, after).get_grouped_opcodes():
        lines.append(b"@@ -%b +%b @@\n" % (_range(hunk[0][1], hunk[-1][2]), _range(hunk[0][3], hunk[-1][4])))
        for kind, old_start, old_end, new_start, new_end in hunk:
            lines += [(b" " if kind == "equal" else b"-") + line for line in before[old_start:old_end]]
            lines += [b"+" + line for line in after[new_start:new_end] if kind != "equal"]
    return b"".join(line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n" for line in lines)


def _range(start: int, end: int) -> bytes:
    return b"%d,%d" % (start + (end > start), end - start)


def _header_name(name: str) -> bytes:
    raw = os.fsencode(name)
    if any(byte < 32 or byte in _ESCAPES for byte in raw):
        return (
            b'"' + b"".join(b"\\%03o" % byte if byte < 32 else _ESCAPES.get(byte, bytes([byte])) for byte in raw) + b'"'
        )
    return raw + b"\t" if b" " in raw else raw


def changed_lines(diff: bytes, name: str) -> tuple[list[bytes], list[bytes]]:
    """The lines that one of our own diffs adds to a file, and those that it removes."""
    header = b"\n--- %b\n+++ %b\n" % (_header_name(f"a/{name}"), _header_name(f"b/{name}"))
    body = re.split(rb'\n--- "?a/.*\n\+\+\+ "?b/', (b"\n" + diff).partition(header)[2], maxsplit=1)[0].split(b"\n")
    return [line[1:] for line in body if line[:1] == b"+"], [line[1:] for line in body if line[:1] == b"-"]
