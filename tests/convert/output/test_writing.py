import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest

from autohalf.cli import main
from autohalf.common.errors import CommandError
from autohalf.convert.output.diffs import Change
from autohalf.convert.output.writing import write_changes
from helpers import write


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


SCRIPT = b"import torch\nloss = model(x)\nloss.backward()\n"
SIGNALLED = """
import os, signal, sys
from pathlib import Path
from autohalf.convert.output.diffs import Change
from autohalf.convert.output.writing import write_changes

for name in sys.argv[1:]:
    if (child := os.fork()) == 0:
        os.chdir(name)
        signal.signal(number := getattr(signal, name), signal.SIG_DFL)
        rename, os.replace = os.replace, lambda *paths: (os.kill(os.getpid(), number), rename(*paths))
        write_changes([Change(Path(n), n, b"old\\n", b"new\\n", "utf-8") for n in ("a.py", "b.py")])
        os._exit(0)
    print(signal.Signals(-os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])).name, flush=True)
"""


def test_a_signal_takes_effect_once_all_is_written(project):
    names = ["SIGTERM", "SIGHUP", "SIGINT"]
    write({f"{name}/{file}": "old\n" for name in names for file in ("a.py", "b.py")})
    assert subprocess.check_output([sys.executable, "-c", SIGNALLED, *names], text=True).split() == names
    for folder in map(project.joinpath, names):
        assert files(folder).keys() == {"a.py", "b.py", "changes.diff"}
        assert files(folder)["a.py"] == files(folder)["b.py"] == b"new\n"
        subprocess.run(["git", "apply", "-R", *folder.rglob("changes.diff")], cwd=folder, check=True)
        assert files(folder)["a.py"] == files(folder)["b.py"] == b"old\n"


def test_hard_links_stay_one_file_also_when_writing_fails(changes, project, monkeypatch):
    os.link("a.py", "other.py")
    with monkeypatch.context() as patch, pytest.raises(CommandError, match="no file was changed"):
        patch.setattr(os, "replace", lambda *_: os.mkdir("/"))
        write_changes(changes)
    assert files(project) == dict.fromkeys(["a.py", "b.py", "other.py"], b"old\n")
    write_changes(changes)
    assert os.path.samefile("a.py", "other.py") and Path("other.py").read_bytes() == b"new\n"


def test_extended_attributes_stay_and_the_time_moves_on(changes):
    try:
        os.setxattr("a.py", "user.origin", b"lab")
    except (AttributeError, OSError):
        pytest.skip("this file system has no extended attributes")
    os.utime("a.py", (0, 0))
    write_changes(changes)
    assert os.getxattr("a.py", "user.origin") == b"lab" and os.path.getmtime("a.py") > 0


def test_a_link_is_followed_only_inside_the_project(project, capsys):
    for path in (outside := project.parent / "shared.py", inside := project / "real.py"):
        path.write_bytes(SCRIPT)
    os.symlink(outside, "out.py")
    os.symlink("..", "up")
    os.symlink(inside, "in.py")
    for name in ("out.py", "up/shared.py"):
        assert main(["convert", name, "--write"]) == 1 and "symbolic link" in capsys.readouterr().err
    assert main(["convert", "in.py", "--write"]) == 0
    assert outside.read_bytes() == SCRIPT and os.path.islink("in.py") and b"autohalf" in inside.read_bytes()
