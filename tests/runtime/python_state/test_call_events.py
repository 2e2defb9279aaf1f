"""A watch sees the same under `sys.monitoring` as under `sys.setprofile`, and leaves neither switched on."""

import collections
import contextlib
import os
import random
import sys
import threading
import types

import pytest
import torch
from torch import nn

from autohalf.runtime.python_state.trial_runs import NoTrial, TrialRuns

pytestmark = pytest.mark.skipif(sys.version_info < (3, 12), reason="needs sys.monitoring")
TOOL = 4


@pytest.fixture(autouse=True)
def nothing_stays_on():
    yield
    assert sys.monitoring.get_tool(TOOL) is None and not sys.monitoring.get_events(TOOL) and sys.getprofile() is None


@contextlib.contextmanager
def tool_taken():
    sys.monitoring.use_tool_id(TOOL, "another tool")
    try:
        yield
        assert sys.monitoring.get_tool(TOOL) == "another tool"
    finally:
        sys.monitoring.free_tool_id(TOOL)


def test_both_mechanisms_see_the_same():
    layer = nn.TransformerEncoderLayer(8, 2, 8)
    state = types.SimpleNamespace(log=[], counts=collections.Counter(), other=[], profiled=[])

    def halves(x):
        yield from x.chunk(2)

    def call():
        for half in halves(layer(torch.ones(4, 2, 8))):
            state.log.append(half.dim() * random.random())
            list.append(state.other, os.environ.get("A_SETTING"))
            state.counts.update(*[["calls"]])
        return sys.getprofile() is not None

    def watch():
        is_profiled = (trials := TrialRuns([call])).run(call)
        watcher, found = trials.watcher, trials.watcher.snapshot
        handled = {name for name, item in vars(state).items() if id(item) in watcher.handled}
        code = {key for key, (_, space) in found.reads.code.items() if space is not vars(threading)}
        return is_profiled, (code, found.reads.environment, handled, watcher.hazards, watcher.access.ops)

    watch()
    monitored = watch()
    with tool_taken():
        profiled = watch()
    assert (monitored[0], profiled[0]) == (False, True) and monitored[1] == profiled[1]
    assert monitored[1][2] == {"log", "counts", "other"}


def test_a_function_that_has_run_before_is_still_stopped(capsys):
    def show(step):
        (print if step == 99 else abs)(step)

    def call():
        for step in range(100):
            show(step)

    for _ in range(2):
        with pytest.raises(NoTrial, match="print"):
            TrialRuns([call]).run(call)
        assert not sys.monitoring.get_local_events(TOOL, show.__code__)
    assert not capsys.readouterr().out


def test_a_script_that_swallows_the_stop_gets_no_trial():
    def call():
        with contextlib.suppress(BaseException):
            print("loss")

    with pytest.raises(NoTrial):
        TrialRuns([call]).run(call)


def test_another_thread_neither_hides_a_function_nor_is_stopped(capsys):
    started, shown = threading.Lock(), threading.Lock()

    def show():
        print("loss")

    def other():
        with started:
            show()
            shown.release()

    def call():
        started.release()
        with shown:
            show()

    started.acquire()
    shown.acquire()
    (thread := threading.Thread(target=other)).start()
    with pytest.raises(NoTrial, match="print"):
        TrialRuns([call]).run(call)
    thread.join()
    assert capsys.readouterr().out == "loss\n"
