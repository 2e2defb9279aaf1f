"""Converting and running scripts from tests."""

import collections
import concurrent.futures
import contextlib
import faulthandler
import functools
import gc
import io
import json
import multiprocessing
import os
import pickle
import pkgutil
import runpy
import shutil
import signal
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
TIMEOUT_S = float(os.environ.get("SCRIPT_TIMEOUT", "300"))  # a script then fails, with the stacks of its threads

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


def _child(script, arguments, environment, prepare, counting, log, pipe):
    os.dup2(os.open(log, os.O_WRONLY), 2)  # for what C++ and faulthandler have to say
    faulthandler.enable(sys.__stderr__)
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
        pipe.send(f"{traceback.format_exc()}\nIts stderr:\n{err.getvalue()}\nIts report:\n{autohalf.report()}")


@contextlib.contextmanager
def _forked(given, pipe):
    process = _processes.Process(target=_child, args=(*given, pipe))
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


_FRESH = """
import multiprocessing.connection, pickle, sys
sys.path[:] = pickle.load(sys.stdin.buffer)
import helpers
helpers._child(*pickle.load(sys.stdin.buffer), multiprocessing.connection.Connection(int(sys.argv[1])))
"""


@contextlib.contextmanager
def _fresh(given, pipe):
    """Importing torch's compiler asks the driver for its cards, and no fork of such a process can use them."""
    command = [sys.executable, "-c", _FRESH, str(pipe.fileno())]
    with subprocess.Popen(command, env=given[2], stdin=subprocess.PIPE, pass_fds=[pipe.fileno()]) as process:
        try:
            process.stdin.write(pickle.dumps([str(ROOT), *map(os.path.abspath, sys.path)]) + pickle.dumps(given))
            process.stdin.close()
            yield process
        finally:
            process.kill()


def with_graphs(monkeypatch):
    """Real ones where there is a GPU."""
    if not torch.cuda.is_available():
        emulated_graphs.install(monkeypatch)


def with_quick_compiler(monkeypatch):
    """Generating C++ takes long on a CPU. Tracing and AOT autograd still run."""
    if not torch.cuda.is_available():
        in_place_of_inductor(monkeypatch, torch._dynamo.lookup_backend("aot_eager"))


def in_place_of_inductor(monkeypatch, backend):
    monkeypatch.setattr("autohalf.runtime.core.torch_private.inductor", lambda graph, inputs, _: backend(graph, inputs))


def events():
    return collections.Counter(autohalf.report()["events"])


def notes():
    return " ".join(autohalf.report()["notes"])


def run(script="train.py", *arguments, prepare=(), counting=True, **environment):
    """In a process of its own. Without a GPU, that is forked from one that has imported torch.

    Each of `prepare` is given a MonkeyPatch. Counting the products slows every op.
    """
    ours, theirs = _processes.Pipe(duplex=False)
    start = _fresh if torch.cuda.is_available() else _forked
    given = Path(script).resolve(), arguments, user_environment(**environment), prepare, counting
    with tempfile.NamedTemporaryFile("r", errors="replace") as log, start((*given, log.name), theirs) as process:
        theirs.close()
        if not ours.poll(TIMEOUT_S):
            os.kill(process.pid, signal.SIGABRT)  # faulthandler logs where each thread is
            ours.poll(5)
        try:
            outcome = ours.recv() if ours.poll() else "the script hangs"
        except EOFError:
            outcome = "the script has crashed, or has given no result in time"
        assert isinstance(outcome, Run), f"{outcome}\n{log.read()}"
    return outcome


def run_ranks(script="train.py", *arguments, count=2, **options):
    """As torchrun would start them, on the loopback interface and, unless `options` name cards, on the CPU."""
    # As torchrun does, this process keeps the store. A port that is only looked up may be taken before a rank binds it.
    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    loopback = "lo" if sys.platform == "linux" else "lo0"
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "WORLD_SIZE": str(count)}
    shared |= {"TORCHELASTIC_USE_AGENT_STORE": "True", "TORCHELASTIC_RESTART_COUNT": "0", "CUDA_VISIBLE_DEVICES": ""}
    shared |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    with concurrent.futures.ThreadPoolExecutor(count) as pool:
        places = [{"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(count)]
        ranks = [pool.submit(run, script, *arguments, **shared | place | options) for place in places]
    failures = [f"Rank {number}: {rank.exception()}" for number, rank in enumerate(ranks) if rank.exception()]
    assert not failures, "\n".join(failures)
    return [rank.result() for rank in ranks]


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
