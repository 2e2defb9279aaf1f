import io
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from autohalf.common.errors import CommandError
from autohalf.tuning.sandbox import macos, shadow, supervisor
from autohalf.tuning.sandbox.job import Job
from autohalf.tuning.sandbox.launch import KEPT_OUTPUT, new_scratch, run_job
from autohalf.tuning.sandbox.protection import choose_protection
from helpers import write


def shell(protection, script, timeout=60):
    job = Job(protection, os.getcwd(), os.getcwd(), new_scratch(), ["/bin/sh", "-c", script])
    outcome = run_job(job, os.environ, timeout)
    assert not os.path.exists(job.scratch)
    return outcome


def is_running(pid):
    return Path("/proc", str(pid)).exists()


def test_a_job_sees_its_own_writes_and_the_user_does_not(protection, project):
    write({"runs/best.pt": "best", "notes.txt": "mine", "../outputs/table.csv": "rows"})
    outcome = shell(protection, "mv runs old && echo new > notes.txt && rm -r ../outputs && cat old/best.pt notes.txt")
    assert (outcome.status, outcome.output) == (0, "bestnew\n")
    assert [Path(name).read_text() for name in ("runs/best.pt", "notes.txt", "../outputs/table.csv")] == [
        "best",
        "mine",
        "rows",
    ]


def test_absolute_paths_links_and_large_files_do_not_lead_out(enforced, project, tmp_path_factory):
    (elsewhere := tmp_path_factory.mktemp("elsewhere") / "only.pt").write_text("only")
    Path("link.pt").symlink_to(elsewhere)
    with open("large.pt", "wb") as file:
        file.truncate(shadow.LARGEST_COPY + 1)
    shell(
        enforced,
        f"echo x > {elsewhere}; echo x > link.pt; echo x > large.pt; rm {project}/link.pt; touch {project}/new",
    )
    assert elsewhere.read_text() == "only" and os.path.getsize("large.pt") == shadow.LARGEST_COPY + 1
    assert sorted(os.listdir()) == ["large.pt", "link.pt"]


def test_another_program_changes_no_real_files_mode_or_times(enforced, project, tmp_path_factory):
    (elsewhere := tmp_path_factory.mktemp("elsewhere") / "only.pt").write_text("only")
    write({"own.txt": ""})
    Path("link.pt").symlink_to(elsewhere)
    before = [path.stat().st_ctime_ns for path in (elsewhere, project / "own.txt")]
    changes = f"chmod 600 {elsewhere} link.pt {project}/own.txt; touch -d 2001-01-01 {elsewhere} link.pt"
    outcome = shell(enforced, f"{changes}; chmod 751 own.txt; ls -l own.txt")
    assert [path.stat().st_ctime_ns for path in (elsewhere, project / "own.txt")] == before
    assert "-rwxr-x--x" in outcome.output


def test_the_temporary_folder_may_lie_in_the_project(protection, project, monkeypatch):
    write({"tmp/mine.txt": "mine"})
    monkeypatch.setattr(tempfile, "tempdir", str(project / "tmp"))
    assert shell(protection, "cat tmp/mine.txt; rm tmp/mine.txt").output == "mine"
    assert os.listdir("tmp") == ["mine.txt"]


@pytest.fixture
def as_root():
    if sys.platform != "linux" or subprocess.run(["unshare", "-m", "true"], capture_output=True).returncode:
        pytest.skip("needs the right to mount a file system and to become another user")


def test_a_full_temporary_folder_is_not_blamed_on_the_script(as_root, project, tmp_path):
    code = """
import os
from autohalf.tuning.sandbox.launch import CommandError, Job, new_scratch, run_job
from autohalf.tuning.sandbox.protection import refused_write
def run(script):
    try: print(refused_write(run_job(Job("unenforced", os.getcwd(), os.getcwd(), new_scratch(), ["/bin/sh", "-c", script]), os.environ, 60).output))
    except CommandError as error: print(error)
run("true"); run("head -c 9000000 /dev/zero > out 2> /dev/null")
open("too large to copy", "wb").write(bytes(9_000_000)); run("true")
"""
    (small := tmp_path / "small").mkdir()
    mounted = f'mount -t tmpfs -o size=4m none {small} && TMPDIR={small} "$0" -c "$1"'
    said = subprocess.check_output(["unshare", "-m", "sh", "-c", mounted, sys.executable, code], text=True).splitlines()
    assert ["Set TMPDIR to a folder with more room" in line for line in said] == [False, True, True]


@pytest.mark.parametrize("shared", [".", "runs"])
def test_a_project_of_another_group_gets_a_protection_under_which_it_can_write(shared, as_root):
    """Without root, an overlay answers EOVERFLOW there. The user keeps only the right to read this Python."""
    code = """
import os
from pathlib import Path
from autohalf.tuning.sandbox.protection import Job, choose_protection, new_scratch, run_job
kind = choose_protection("auto", Path.cwd(), True)
print(run_job(Job(kind, os.getcwd(), os.getcwd(), new_scratch(), ["/bin/sh", "-c", "echo written > runs/new; cat runs/new"]), os.environ, 60).output)
"""
    user = ["--reuid=4320", "--regid=4320", "--groups=4321", "--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]  # fmt: skip
    with tempfile.TemporaryDirectory() as folder:
        os.mkdir(runs := Path(folder, "runs"))
        for path in (Path(folder), runs):
            os.chown(path, 4320, 4321 if path == Path(folder, shared) else 4320)
            path.chmod(0o2775)
        output = subprocess.check_output(["setpriv", *user, sys.executable, "-c", code], cwd=folder, text=True)
        assert output.strip() == "written" and not os.listdir(runs)


def test_without_the_kernels_help_python_refuses_what_it_can_see(tmp_path):
    (precious := tmp_path / "precious").write_text("mine")
    (inside := tmp_path / "inside").mkdir()
    code = f"""
import os, pathlib, shutil
from autohalf.tuning.sandbox.write_guard import refuse_writes_outside
refuse_writes_outside([{str(inside)!r}])
os.chdir({str(inside)!r}); os.makedirs("a/b"); open("a/b/c", "w").close(); shutil.rmtree("a"); os.symlink("../precious", "link")
for attempt in (lambda: open("link", "a"), lambda: os.remove("../precious"), lambda: os.rename("link", "../precious")):
    try: attempt()
    except PermissionError as error: print(os.path.basename(error.filename))
"""
    assert subprocess.check_output([sys.executable, "-Bc", code], text=True).split() == ["precious"] * 3
    assert precious.read_text() == "mine"


@pytest.mark.skipif(sys.platform != "linux", reason="other systems cannot follow a process that detaches")
def test_a_hang_ends_with_all_its_processes_and_bounded_output(project):
    outcome = shell("unenforced", "head -c 900000 /dev/zero; setsid sleep 100 & echo; echo $!; sleep 100", timeout=5)
    assert outcome.status is None and len(outcome.output) == KEPT_OUTPUT
    assert not is_running(int(outcome.output.split()[-1]))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_killing_the_tuner_ends_the_job(project, tmp_path):
    code = f"""
import os
from autohalf.tuning.sandbox.launch import Job, new_scratch, run_job
run_job(Job("unenforced", os.getcwd(), os.getcwd(), new_scratch(), ["/bin/sh", "-c", "echo $$ > {tmp_path}/pid; sleep 100"]), os.environ, 100)
"""
    tuner = subprocess.Popen([sys.executable, "-c", code])
    wait_until(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text())
    tuner.kill()
    tuner.wait()
    wait_until(lambda: not is_running(int((tmp_path / "pid").read_text())))


@pytest.mark.parametrize(("answer", "goes_on"), [("yes\n", True), ("\n", False), (None, False)])
def test_without_enforcement_it_takes_a_yes(answer, goes_on, project, monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", io.StringIO(answer or "yes\n"))
    monkeypatch.setattr(sys.stdin, "isatty", lambda: answer is not None, raising=False)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    if goes_on:
        assert choose_protection("unenforced", project, False) == "unenforced"
        assert "subprocess or C code could change" in capsys.readouterr().err
    else:
        with pytest.raises(CommandError, match="subprocess or C code.*--allow-unprotected"):
            choose_protection("unenforced", project, False)


def test_a_protection_that_lets_a_write_through_is_not_believed(project, monkeypatch):
    monkeypatch.setattr("autohalf.tuning.sandbox.protection.Job", lambda _, *a, **k: Job("unenforced", *a, **k))
    with pytest.raises(CommandError, match="copy: it let a write through"):
        choose_protection("auto", project, False)


def test_no_path_becomes_part_of_the_macos_profile():
    command = macos.confined(["python"], ['/a") (allow default'])
    assert "/a" not in command[2] and command[3:] == ["-D", 'P0=/a") (allow default', "python"]


@pytest.mark.skipif(not shutil.which("ps"), reason="needs ps")
def test_descendants_are_found_across_sessions():
    with subprocess.Popen(
        ["/bin/sh", "-c", "sleep 100 & echo $!; wait"], stdout=subprocess.PIPE, start_new_session=True
    ) as child:
        grandchild = int(child.stdout.readline())
        found = supervisor.descendants(os.getpid())
        os.kill(grandchild, 9)
    assert {child.pid, grandchild} <= set(found)


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)
