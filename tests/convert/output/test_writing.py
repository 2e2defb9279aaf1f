import errno
import os
from pathlib import Path

import pytest

from autohalf.common.errors import CommandError
from autohalf.convert.output.diffs import Change
from autohalf.convert.output.writing import write_changes


@pytest.fixture
def changes(project):
    for name in ("a.py", "b.py"):
        Path(name).write_bytes(b"old\n")
    return [Change(project / name, name, b"old\n", b"new\n", "utf-8") for name in ("a.py", "b.py")]


def files(project):
    return {path.name: path.read_bytes() for path in project.rglob("*") if path.is_file() and path.name != ".gitignore"}


@pytest.mark.parametrize(("call", "successes"), [*(("fsync", n) for n in range(5)), ("replace", 0), ("replace", 1)])
def test_a_full_disk_at_any_point_changes_nothing(call, successes, changes, project, monkeypatch):
    real, calls = getattr(os, call), []

    def failing(*arguments):
        calls.append(arguments)
        if len(calls) == successes + 1:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real(*arguments)

    monkeypatch.setattr(os, call, failing)
    with pytest.raises(CommandError, match="No space left"):
        write_changes(changes)
    assert files(project) == {"a.py": b"old\n", "b.py": b"old\n"}


def test_a_file_that_was_edited_meanwhile_is_not_overwritten(changes, project):
    Path("b.py").write_bytes(b"edited\n")
    with pytest.raises(CommandError, match=r"b\.py has changed"):
        write_changes(changes)
    assert files(project) == {"a.py": b"old\n", "b.py": b"edited\n"}
