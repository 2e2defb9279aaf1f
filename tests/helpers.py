"""Converting and running scripts from tests."""

import collections
import concurrent.futures
import contextlib
import functools
import gc
import io
import json
import multiprocessing
import os
import pkgutil
import runpy
import shutil
import socket
import subprocess
import sys
import tempfile
import textwrap
import traceback
import zlib
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import autohalf
import emulated_graphs
from autohalf.convert.conversion import Converter
from autohalf.recipe import Recipe
from autohalf.runtime.core.thread_state import thread
from autohalf_rules import RULES

ROOT = Path(__file__).resolve().parents[1]
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "convolution", "convolution_backward"}

_processes = multiprocessing.get_context("forkserver")
_PRELOADED = [
    "torch",
    "torch._dynamo.backends.debugging",
    "torch._inductor.compile_fx",
    "numpy",
    "autohalf.convert.conversion",
    *(found.name for found in pkgutil.walk_packages(autohalf.runtime.__path__, "autohalf.runtime.")),
    "pytest",
]
_processes.set_forkserver_preload(_PRELOADED)


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(textwrap.dedent(text).lstrip("\n"), encoding="utf-8")


def convert(script="train.py", rules=RULES, plain=False, also=(), **settings):
    """Convert the files in place."""
    conversion = Converter(script, frozenset(rules), plain=plain, also=also).convert(Recipe(**settings))
    for change in conversion.changes:
        change.path.write_bytes(change.after)
    return conversion


def user_environment(**extra):
    hidden = ("TRITON_INTERPRET", "AUTOHALF")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(hidden)}
    return {**inherited, "OMP_NUM_THREADS": "1", **extra}


def autohalf_command(*arguments, env=None, **options):
    command = [sys.executable, "-m", "autohalf", *arguments]
    return subprocess.run(
        command, capture_output=True, env=user_environment(**env or {}), stdin=subprocess.DEVNULL, **options
    )


class ProductCounter(TorchDispatchMode):
    """Counts the matrix products that really ran, by dtype. An audit's do not count."""

    def __init__(self):
        super().__init__()
        self.counts = collections.Counter()

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket.__name__ in PRODUCTS and not thread.in_trial_run:
            self.counts[args[0].dtype] += 1
        return func(*args, **(kwargs or {}))


Run = collections.namedtuple("Run", "stdout stderr products report")


def _child(script, arguments, environment, prepare, counting, pipe):
    gc.freeze()  # a full collection would copy every page that is shared with the server
    os.environ.clear()
    os.environ.update(environment)
    autohalf.reset()  # it reads the environment
    os.chdir(script.parent)
    sys.argv, sys.dont_write_bytecode = [script.name, *arguments], True
    sys.path.insert(0, str(script.parent))
    multiprocessing.set_start_method("fork", force=True)
    torch.set_num_threads(1)
    for step in prepare:
        step(pytest.MonkeyPatch())
    out, err, counter = io.StringIO(), io.StringIO(), ProductCounter()
    watched = counter if counting else contextlib.nullcontext()
    try:
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err), watched:
            runpy.run_path(script.name, run_name="__main__")
        pipe.send(Run(out.getvalue(), err.getvalue(), dict(counter.counts), autohalf.report()))
    except BaseException:
        pipe.send(traceback.format_exc())


def with_graphs(monkeypatch):
    """Real ones where there is a GPU."""
    if not torch.cuda.is_available():
        emulated_graphs.install(monkeypatch)


def with_quick_compiler(monkeypatch):
    """Generating C++ takes long on a CPU. Tracing and AOT autograd still run."""
    if not torch.cuda.is_available():
        monkeypatch.setattr("autohalf.runtime.core.torch_private.inductor", torch._dynamo.lookup_backend("aot_eager"))


def events():
    return collections.Counter(autohalf.report()["events"])


def notes():
    return " ".join(autohalf.report()["notes"])


def run(script="train.py", *arguments, prepare=(), counting=True, **environment):
    """In a process of its own, forked from one that has imported torch. Each of `prepare` is given a MonkeyPatch.

    Counting the products slows every op.
    """
    ours, theirs = _processes.Pipe(duplex=False)
    given = Path(script).resolve(), arguments, user_environment(**environment), prepare, counting, theirs
    process = _processes.Process(target=_child, args=given)
    process.start()
    theirs.close()
    try:
        assert ours.poll(300), "the script gave no result"
        outcome = ours.recv()
    finally:
        process.kill()
        process.join()
    assert isinstance(outcome, Run), outcome
    return outcome


def run_ranks(script="train.py", *arguments, count=2, **options):
    """As torchrun would start them, on the CPU and the loopback interface."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "WORLD_SIZE": str(count)}
    shared |= {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0", "CUDA_VISIBLE_DEVICES": ""}
    with concurrent.futures.ThreadPoolExecutor(count) as pool:
        ranks = [{"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(count)]
        return list(pool.map(lambda rank: run(script, *arguments, **shared | rank | options), ranks))


def declined(conversion):
    return "\n".join(note.message for note in conversion.notes if not note.applied)


@functools.cache
def original_figures(case):
    """From a copy, since a case may write files."""
    with tempfile.TemporaryDirectory() as folder:
        return figures(run(shutil.copy(case, folder), counting=False))


def figures(outcome):
    return json.loads(outcome.stdout.splitlines()[-1].removeprefix("RESULT "))


def in_turn(cases, count, name):
    """Other cases for each commit, since all of them would take too long."""
    commit = subprocess.run(["git", "rev-parse", "HEAD"], cwd=ROOT, capture_output=True).stdout
    return sorted(cases, key=lambda case: zlib.crc32(name(case).encode() + commit) * 2654435761 % 2**32)[:count]
