import contextlib
import random
import sys
import types
import weakref

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from autohalf.runtime.script_code.needed_waits import why_wait_is_needed
from autohalf.runtime.script_code.totals import why_visible
from code_samples import SCOPES, chance, execute, indented, programs

ADD, APPEND = "total += ah.async_item(x)", "losses.append(ah.async_item(x))"
SETTLE = "total = ah.sync_items(total)\nlosses = ah.sync_items(losses)"


class StandIn(float):
    def __add__(self, other):
        return self

    __radd__ = __add__


def loop(body, before="pass", after="str(total), str(losses)"):
    return f"total, losses = 0, []\n{before}\nfor x in range(3):\n{indented(body)}\n{SETTLE}\n{after}"


def reasons(text, scope, **names):
    """Why each read waited, with None for a deferred one."""
    found = set()

    def async_item(number):
        caller = sys._getframe(1)
        found.add(reason := why_visible(caller, (int, float)) or why_wait_is_needed(caller, True))
        return number if reason else StandIn(number)

    def sync_items(total):
        if isinstance(total, list):
            total[:] = map(float, total)
        return float(total) if isinstance(total, StandIn) else total

    def tensor(*args, **kwargs):
        return types.SimpleNamespace(to=tensor, copy_=tensor, pin_memory=tensor, cuda=tensor)

    runtime = types.ModuleType("autohalf")
    vars(runtime).update(async_item=async_item, later=async_item, sync_items=sync_items, settled=sync_items)
    execute(text, scope, ah=runtime, tensor=tensor, **names)
    return found


LABELS = "batch = lambda: 0\nbatch.y = type('Tensor', (), {'is_cpu': True, 'device': 0})()"
DEFERRED = [
    loop(ADD),
    loop(APPEND),
    loop(f"{ADD}\n{APPEND}").replace("async_item", "later").replace("sync_items", "settled"),
    loop("total += 2 * ah.async_item(x + 1) * len(str(x)) / max(1, x, key=abs) - x.real"),
    loop("losses.append(ah.async_item(x) * (2 if x else 3))"),
    loop(f"{ADD}\nif x:\n{indented(SETTLE)}\n    str(total), time.time()\n    total = 0"),
    loop(f"{APPEND}\nif x:\n{indented(SETTLE)}\n    max(losses[-2:])"),
    loop(f"try:\n    {ADD}\nexcept KeyError:\n    continue"),
    loop(f"{ADD}\ntensor().pin_memory().to(device, non_blocking=True)", "device = 'cuda'"),
    loop(f"{ADD}\ntensor().cuda(non_blocking=True), tensor().to('cpu')"),
]
WAITING = [
    (loop(f"{ADD}\nif total > 1e3: break"), "can read total"),
    (loop(f"{APPEND}\nif x: str(losses)"), "can read losses"),
    (loop(f"{ADD}\ntotal *= 0.9"), "can read total"),
    (f"total = 0\ntry:\n{indented(loop(ADD))}\nexcept KeyboardInterrupt:\n    str(total)", "can read total"),
    (f"with contextlib.suppress(KeyError):\n{indented(loop(APPEND))}\nstr(losses)", "can read losses"),
    (loop(APPEND, "log = {'losses': losses}"), "another name"),
    (loop(APPEND, "losses = other = []"), "another name"),
    (loop(APPEND, "import collections\nlosses = collections.deque()"), "not a plain list"),
    (loop(ADD, "total = 1j"), "not a plain number"),
    (loop(ADD, "show = lambda: total"), "other code can read"),
    (loop(f"{ADD}\nlocals()"), "other code can read"),
    (loop("str(ah.async_item(x))"), "not just added"),
    (loop("total = ah.async_item(x)"), "not just added"),
    (loop("total += sum(map(ah.async_item, [x]))"), "not just added"),
    (loop("log['a'].append(ah.async_item(x))", "log = {'a': []}"), "not just added"),
    (loop(f"{ADD}\ntime.perf_counter()"), "reads a clock"),
    (loop(f"{ADD}\ntimer.lap()", "class Timer:\n    def lap(self): time.time()\ntimer = Timer()"), "reads a clock"),
    (loop(f"tensor().to('cpu', non_blocking=True)\n{ADD}"), "copy to the host"),
    (loop(f"tensor().to(host, non_blocking=True)\n{ADD}", "host = 'cpu'"), "copy to the host"),
    (loop(f"fetch()\n{ADD}", "def fetch(): tensor().copy_(1, non_blocking=True)"), "copy to the host"),
    (loop(f"move('cpu')\n{ADD}", "def move(to): tensor().to(to, non_blocking=True)"), "copy to the host"),
    (loop(f"tensor().to('cpu', True)\n{ADD}"), "copy to the host"),
    (loop(f"tensor().to('cpu', **{{'non_blocking': True}})\n{ADD}"), "copy to the host"),
    (loop(f"tensor().to(batch.y.device, non_blocking=True)\n{ADD}", LABELS), "copy to the host"),
    (loop(ADD, "stage = tensor().pin_memory()"), "pinned memory"),
]


@pytest.mark.parametrize("scope", SCOPES)
@pytest.mark.parametrize("text", DEFERRED, ids=lambda _: "")
def test_a_read_that_nothing_can_see_is_deferred(text, scope):
    assert reasons(text, scope) == {None}


@pytest.mark.parametrize("scope", SCOPES)
@pytest.mark.parametrize(("text", "words"), WAITING, ids=lambda value: "" if "\n" in value else value)
def test_any_other_read_waits(text, words, scope):
    [reason] = reasons(text, scope)
    assert words in (reason or "")


def test_a_notebooks_globals_get_plain_numbers_and_its_functions_do_not_wait():
    assert None not in reasons(loop(APPEND), "script", __file__=None)
    assert reasons(loop(APPEND), "function", __file__=None) == {None}


def test_looking_at_a_frame_neither_keeps_nor_loses_its_values():
    text = loop(f"big = set()\nalive = ref(big)\n{ADD}\ndel big\nassert alive() is None")
    sys.setprofile(lambda *_: None)  # Python then writes a frame's copy of its variables back
    try:
        assert reasons(text, "function", ref=weakref.ref) == {None}
    finally:
        sys.setprofile(None)


STATEMENTS = [
    ADD,
    APPEND,
    SETTLE,
    "see(total)",
    "see(*losses)",
    "total, losses = 0, []",
    "alias = losses",
    "see(*alias)",
]


@settings(max_examples=100)
@given(programs([*STATEMENTS, f"{ADD}\n{APPEND}\ntrip()\n{SETTLE}"]), st.sampled_from(SCOPES))
def test_no_program_sees_a_stand_in(program, scope):
    seen = []
    for seed in range(4):
        with contextlib.suppress(KeyError):
            text = f"total, losses, alias, x = 0, [], [], 1\n{program}"
            reasons(text, scope, see=lambda *values: seen.extend(values), **chance(random.Random(seed)))
    assert StandIn not in map(type, seen)
