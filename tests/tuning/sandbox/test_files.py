"""What real trials may do to files, under each protection."""

import contextlib
import http.server
import os
import threading
from pathlib import Path

import pytest

from autohalf.recipe import Recipe
from autohalf.tuning.candidates.trials import Candidate
from autohalf.tuning.sandbox import shadow
from helpers import write
from tuning.sandbox.test_habits import snapshot
from tuning.scripts import write_loop

EVERY_KIND_OF_WRITE = """
import glob, pathlib, shutil, sqlite3, tarfile, tempfile, numpy
out, project = pathlib.Path({out!r}), pathlib.Path({project!r})
assert sorted(os.listdir(out)) == ["best.pt", "log.txt", "old"] and (out / "log.txt").read_text() == "mine"
assert len(list(pathlib.Path("data").rglob("*.txt"))) == len(glob.glob("data/*/*.txt")) == {many}
torch.save(torch.ones(2), out / "best.pt"); assert torch.load(out / "best.pt").sum() == 2
with open(out / "log.txt", "a") as log: log.write(" and more")
assert (out / "log.txt").read_text() == "mine and more"
shutil.rmtree(out / "old"); assert not (out / "old").exists()
os.makedirs(out / "a" / "b"); numpy.save(out / "a" / "b" / "x.npy", [1]); numpy.savetxt(out / "a" / "y.txt", [1])
shutil.copytree(out / "a", out / "c"); os.replace(out / "log.txt", out / "c" / "log.txt")
assert sorted(os.listdir(out / "c")) == ["b", "log.txt", "y.txt"]
sqlite3.connect(out / "runs.db").execute("create table t (a)")
with tarfile.open(out / "all.tar", "w") as archive: archive.add(out / "c")
tempfile.NamedTemporaryFile(dir=out).close()
import io; io.FileIO(out / "raw.bin", "w").write(b"raw"); assert (out / "raw.bin").read_bytes() == b"raw"
assert isinstance(open(out / "raw.bin", "rb", buffering=0), io.FileIO)
sqlite3.connect(f"file:{{out}}/by%20uri.db?mode=rwc", uri=True).execute("create table t (a)")
assert sqlite3.connect(f"file:{{out}}/by%20uri.db?mode=ro", uri=True).execute("select * from t").fetchall() == []
sqlite3.connect("file::memory:", uri=True).execute("create table t (a)"); assert not os.path.exists(":memory:")
os.fchmod(os.open(out.parent / "marked", os.O_RDONLY), 0o600); os.utime(out.parent / "marked", (0, 0))
for name in os.listxattr(out.parent / "marked") if sys.platform == "linux" else (): os.removexattr(out.parent / "marked", name)
assert os.stat(out.parent / "marked").st_mode & 0o777 == 0o600
assert __import__("copy").deepcopy([torch.load, open, os.listdir]) == [torch.load, open, os.listdir]
assert os.path.getsize("large.pt") > 1000; torch.save(1, "large.pt"); assert os.path.getsize(project / "large.pt") < 9000
os.rename("data/many/0.txt", "data/many/moved"); open("data/many/cache", "w").close(); open("link.pt", "w").close()
"""


def test_pythons_writes_are_thrown_away_wherever_they_go(protection, project, tmp_path, tmp_path_factory, tune):
    out = tmp_path_factory.mktemp("far") / "runs"
    many = shadow.MOST_ENTRIES + 1
    write({f"{out}/best.pt": "best", f"{out}/log.txt": "mine", f"{out}/old/deep/1.pt": "one"})
    write({f"data/many/{number}.txt": "" for number in range(many)})
    Path("link.pt").symlink_to(out / "best.pt")
    with open("large.pt", "wb") as file:
        file.truncate(shadow.LARGEST_COPY + 1)
    write_loop(before=EVERY_KIND_OF_WRITE.format(out=str(out), project=str(project), many=many))
    (marked := out.parent / "marked").touch()
    with contextlib.suppress(OSError, AttributeError):  # not every system has them
        os.setxattr(marked, "user.origin", b"mine")
    before = snapshot(tmp_path), snapshot(out), marked.stat().st_ctime_ns
    done = tune("--trials", "1", "--protection", protection)
    assert (snapshot(tmp_path), snapshot(out), marked.stat().st_ctime_ns) == before and done.trials[1]["step_ms"]


def test_an_absolute_import_path_finds_the_converted_files(protection, project, runner):
    write_loop("engine.py", inside="assert h.dtype == (torch.bfloat16 if 'autohalf' in globals() else h.dtype)")
    write({"train.py": f"import sys\nsys.path.insert(0, {str(project)!r})\nimport engine\n"})
    Path("engine.py").write_text(
        Path("engine.py").read_text().replace("x = torch.randn", "print('autohalf' in globals()); x = torch.randn")
    )
    assert "True" in runner(protection=protection).run("1", Candidate(Recipe(level="O0"))).log.read_text()


def test_a_write_that_cannot_be_redirected_is_refused_by_name(enforced, tmp_path_factory, tune, runner):
    out = tmp_path_factory.mktemp("far")
    write_loop(before=f"import subprocess; subprocess.run(['touch', '{out}/mark'], check=True)")
    done = tune("--trials", "1", "--protection", enforced, status=None)
    assert not os.listdir(out)
    if enforced == "copy":
        assert done.status == 1 and f"{out}/mark" in done.stderr and f"--allow-write {out}" in done.stderr
    runner(protection=enforced, allow_write=(str(out),)).run("0", Candidate(None))
    assert os.listdir(out) == ["mark"]


def test_the_sources_cannot_be_opened_to_trials(tune):
    write_loop()
    assert "would let trials replace train.py" in tune("--allow-write", ".", status=2).stderr


@pytest.fixture
def server():
    requests = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"samples")

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{running.server_port}/set", requests
        running.shutdown()


DOWNLOADS = """
import urllib.request
os.mkdir("outputs"); open("outputs/log.txt", "w").close()
if not os.path.exists("data/raw/unpacked"):
    os.makedirs("data/raw")
    with open("data/raw/archive", "wb") as file:
        file.write(urllib.request.build_opener(urllib.request.ProxyHandler({{}})).open({url!r}).read())
    with open("data/raw/unpacked", "w") as file:
        file.write(open("data/raw/archive").read())
assert open("data/raw/unpacked").read() == "samples"
"""


def test_a_download_happens_once_and_outputs_are_not_shared(protection, server, project, tune):
    url, requests = server
    write_loop(before=DOWNLOADS.format(url=url))
    done = tune("--trials", "1", "--protection", protection)
    assert done.trials[1]["step_ms"] and requests == ["/set"]
    assert sorted(os.listdir()) == [".autohalf", "train.py"] and not os.listdir(".autohalf/caches")


def test_logging_services_stay_off_whatever_the_script_asks(tune):
    write({"wandb.py": "def init(mode=None): assert mode == 'disabled'\n"})
    write_loop(before="import wandb; wandb.init(mode='online')")
    done = tune("--trials", "1")
    assert done.trials[1]["step_ms"] and "logging to W&B was switched off" in done.stderr


@pytest.mark.slow
def test_a_script_that_prepares_its_process_gets_a_fresh_one(project, tune):
    write_loop("loop.py", before="print('fresh:', os.environ['FRESH'])")
    write(
        {
            "train.py": "import os, sys\nos.environ.update(MKL_NUM_THREADS='1', FRESH=str('torch' not in sys.modules))\nimport loop\n"
        }
    )
    tune("--trials", "1", "--run-steps", "1")
    assert "fresh: True" in next(project.glob(".autohalf/studies/*/1/output.txt")).read_text()
