"""`undo` goes by the source. The diffs that `--write` has saved only settle doubts, and show what has to stay."""

import collections
import os
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from autohalf_rules import Analysis, Note, Rewrite, RewriteError, restore
from autohalf_rules.analysis.source import Source
from autohalf_rules.undo.copies import History
from autohalf_rules.undo.restoring import RULE

from ..common import state_folder
from ..common.errors import CommandError
from .output.diffs import changed_lines
from .output.writing import APPLIED, DIFF_NAME
from .sources.project_files import ProjectFiles
from .sources.source_files import SourceFile

_HELPER_OF_PLAIN = '"""What leaves autocast is float32 again."""'
_STOCK = "cannot be reversed: an edit made with --plain, or a number that tune changed, looks like your own code"


class _Written(NamedTuple):
    """What one `--write` did to one file."""

    diff: Path
    added: list[str]
    removed: list[str]


def undone(project: ProjectFiles, analysis: Analysis) -> Rewrite:
    saved = [(path, path.read_bytes()) for path in sorted(Path(state_folder.NAME, APPLIED).glob(f"*/{DIFF_NAME}"))]
    past = {name: list(_writes_to(file, saved)) for name, file in project.files.items()}
    histories = {
        name: History("\n".join(n for w in writes for n in w.added), "\n".join(n for w in writes for n in w.removed))
        for name, writes in past.items()
        if writes
    }
    try:
        result = restore(analysis, histories)
    except RewriteError as error:
        raise CommandError(f"{error}. This is a fault in autohalf; no file was changed") from error
    sources = analysis.project.sources.values()
    staying = [note for s in sources for note in _stock_edits(s, result.texts.get(s.path, s.text), past[s.path])]
    return Rewrite(result.texts, result.notes + staying)


def _writes_to(file: SourceFile, saved: list[tuple[Path, bytes]]) -> Iterator[_Written]:
    for path, diff in saved:
        added, removed = (
            [line for raw in lines for line in _code_in(file, raw)] for lines in changed_lines(diff, file.name)
        )
        if added or removed:
            yield _Written(path, added, removed)


def _code_in(file: SourceFile, raw: bytes) -> list[str]:
    text = raw.decode(file.encoding, errors="replace")
    if file.notebook:  # a line of JSON, with one line of a cell or all of them
        text = text.strip().strip(",").strip('"').replace("\\n", "\n").replace('\\"', '"')
    return [line.strip() for line in text.splitlines() if line.strip()]


def _stock_edits(source: Source, restored: str, writes: list[_Written]) -> Iterator[Note]:
    """The lines that `--write` has put in, that are still there, and that do not name autohalf."""
    gained = collections.Counter(line for write in writes for line in write.added)
    gained.subtract(line for write in writes for line in write.removed)
    remaining = {line.strip() for line in restored.splitlines()}
    for number, line in enumerate(map(str.strip, source.lines), 1):
        if gained[line] > 0 and line in remaining and "autohalf" not in line and line.strip(")]},"):
            diff = shlex.quote(os.fspath(next(write.diff for write in reversed(writes) if line in write.added)))
            yield Note(RULE, source.path, number, False, f"{_STOCK}. To take back that whole run: git apply -R {diff}")
        elif line == _HELPER_OF_PLAIN:
            yield Note(RULE, source.path, number, False, _STOCK)
