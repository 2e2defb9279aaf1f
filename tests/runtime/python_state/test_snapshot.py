"""A guard notices each change that a watched call could see, and no other. What it cannot read, it says."""

import os

import pytest
import torch

from autohalf.runtime.python_state import snapshot
from autohalf.runtime.python_state.snapshot import Snapshot
from autohalf.runtime.python_state.state_guard import StateGuard, TensorGuard
from autohalf.runtime.python_state.watcher import Stopped, Watcher

PRELUDE = """
import array, collections, contextvars, dataclasses, functools, itertools, logging, os, queue, random, threading, types, weakref
import numpy as np
import torch

class Plain:
    shared = 1
    def __init__(self, **values): self.__dict__.update(values)
    def method(self): return 1
    @property
    def doubled(self): return 2 * self.rate

class Child(Plain): pass

class Slotted:
    __slots__ = ("rate", "unset")
    def __init__(self): self.rate = 1

def closure():
    rate = 1
    def get(): return rate
    def change():
        nonlocal rate
        rate = 2
    return get, change
"""

# What `s` is, what the call reads, what the script then does, and how the change is described.
NOTICED = {
    "attribute": ("Plain(rate=1)", "s.rate", "s.rate = 2", "`Plain.rate`"),
    "attribute of another type": ("Plain(rate=1)", "s.rate", "s.rate = 1.0", "`Plain.rate`"),
    "sign of zero": ("Plain(rate=0.0)", "s.rate", "s.rate = -0.0", "`Plain.rate`"),
    "nested attribute": ("Plain(a=[{'k': (Plain(rate=1),)}])", "s.a[0]['k'][0].rate", "s.a[0]['k'][0].rate = 2", "`Plain.rate`"),
    "deleted attribute": ("Plain(rate=1)", "s.rate", "del s.rate", "`Plain.rate`"),
    "attribute that appears": ("Plain()", "getattr(s, 'rate', 1)", "s.rate = 2", "`Plain.rate`"),
    "attribute that appears as another goes": ("Plain(other=1)", "s.shared", "del s.other; s.shared = 2", "`Plain.shared`"),
    "attribute by a computed name": ("Plain(rate_1=1)", "getattr(s, 'rate_' + str(1))", "s.rate_1 = 2", "`Plain.rate_1`"),
    "attribute behind a property": ("Plain(rate=1)", "s.doubled", "s.rate = 2", "`Plain.rate`"),
    "attribute behind a weak reference": ("weakref.ref(kept := Plain(rate=1))", "s().rate", "kept.rate = 2", "`Plain.rate`"),
    "attribute behind a partial": ("functools.partial(lambda o: o.rate, Plain(rate=1))", "s()", "s.args[0].rate = 2", "`Plain.rate`"),
    "attribute of a thread's own": ("threading.local(); s.rate = 1", "s.rate", "s.rate = 2", "`_local.rate`"),
    "attribute of a Python module": ("types.ModuleType('settings'); s.rate = 1", "s.rate", "s.rate = 2", "`settings.rate`"),
    "attribute of a function": ("lambda: s.rate; s.rate = 1", "s()", "s.rate = 2", "`<lambda>.rate`"),
    "replaced namespace": ("Plain(rate=1)", "s.rate", "s.__dict__ = {'rate': 2}", ""),
    "hook on a module": ("torch.nn.ReLU()", "s(torch.ones(1))", "s.register_forward_hook(print)", ""),
    "module's empty table, replaced": ("torch.nn.Sequential()", "s(1)", "s._modules = {'0': torch.nn.ReLU()}", ""),
    "slot among filled ones": ("Slotted(); s.unset = 1", "s.rate", "s.rate = 2", "`Slotted.rate`"),
    "emptied slot": ("Slotted(); s.unset = 1", "s.rate", "del s.rate", "`Slotted.rate`"),
    "slot": ("Slotted()", "s.rate", "s.rate = 2", "`Slotted.rate`"),
    "slot that is filled": ("Slotted()", "getattr(s, 'unset', 1)", "s.unset = 2", "`Slotted.unset`"),
    "class attribute": ("Plain()", "s.shared", "Plain.shared = 2", "`Plain.shared`"),
    "attribute of a base class": ("Child()", "s.shared", "Plain.shared = 2", "`Plain.shared`"),
    "shadowed class attribute": ("Child()", "s.shared", "Child.shared = 2", "`Child.shared`"),
    "replaced method": ("Plain()", "s.method()", "Plain.method = lambda self: 2", "`Plain.method`"),
    "replaced class": ("Plain(); Child.shared = 2", "s.shared", "s.__class__ = Child", ""),
    "global": ("1", "s", "s = 2", "`s`"),
    "global of a function that is called": ("lambda: rate; rate = 1", "s()", "rate = 2", "`rate`"),
    "closure cell": ("closure()", "s[0]()", "s[1]()", "`rate`"),
    "mutable default argument": ("lambda rates=[1]: rates[0]", "s()", "s.__defaults__[0][0] = 2", "`list`"),
    "last entry of a long dict": ("dict.fromkeys(range(5000), 1)", "s[4999]", "s[4999] = 2", "`s[4999]`"),
    "new entry of a dict": ("{}", "s.get('rate')", "s['rate'] = 2", "`s['rate']`"),
    "order of a dict": ("{'a': 1, 'b': 1}", "list(s)", "s['a'] = s.pop('a')", "`s['a']`"),
    "order of an OrderedDict": ("collections.OrderedDict(a=1, b=1)", "list(s)", "s.move_to_end('a')", "`s['a']`"),
    "dict behind a read-only view": ("types.MappingProxyType(kept := {'a': 1})", "s['a']", "kept['a'] = 2", "`s['a']`"),
    "middle of a long list": ("[1] * 5000", "s[2345]", "s[2345] = 2", "`s`"),
    "appended item": ("[]", "len(s)", "s.append(1)", "`s`"),
    "member of a set of the same size": ("{1, 2}", "3 in s", "s.remove(1); s.add(3)", "`s`"),
    "full deque": ("collections.deque([1, 2], maxlen=2)", "s[0]", "s.append(3)", "`s`"),
    "NumPy array": ("np.ones(5000)", "s.sum()", "s[2345] = 2", "`s`"),
    "NumPy array through its base": ("np.ones(9)[::2]", "s.sum()", "s.base[4] = 2", "`s`"),
    "shape of a NumPy array": ("np.ones(6)", "len(s)", "s.resize((2, 3), refcheck=False)", "`s`"),
    "bytearray": ("bytearray(3)", "s[1]", "s[1] = 2", "`s`"),
    "array": ("array.array('d', [1])", "s[0]", "s[0] = 2", "`s`"),
    "cleared cache": ("functools.cache(lambda n: torch.ones(n)); s(2)", "s(2)", "s.cache_clear()", "the cache of `s`"),
    "entry pushed out of a cache": ("functools.lru_cache(1)(lambda n: torch.ones(n)); s(2)", "s(2)", "s(3)", "the cache of `s`"),
    "environment variable": ("None", "os.environ['WATCHED_RATE']", "os.environ['WATCHED_RATE'] = '2'", "`$WATCHED_RATE`"),
    "environment variable that is set later": ("None", "os.getenv('LATER')", "os.environ['LATER'] = '2'", "`$LATER`"),
    "context variable": ("contextvars.ContextVar('rate', default=1)", "s.get()", "s.set(2)", "`s`"),
    "Python generator of its own": ("random.Random(0)", "s", "s.random()", "the random generator `s`"),
    "NumPy generator of its own": ("np.random.default_rng(0)", "s", "s.random()", "the random generator `s`"),
    "NumPy RandomState of its own": ("np.random.RandomState(0)", "s", "s.rand()", "the random generator `s`"),
    "torch generator of its own": ("torch.Generator()", "s", "torch.rand(1, generator=s)", "the random generator `s`"),
    "training flag": ("torch.nn.Dropout()", "s(torch.ones(2))", "s.eval()", "`Dropout.training`"),
    "replaced parameter": ("torch.nn.Linear(2, 2)", "s(torch.ones(2))", "s.bias = torch.nn.Parameter(s.bias.data)", "`bias`"),
    "replaced layer": ("torch.nn.Sequential(torch.nn.ReLU())", "s(torch.ones(2))", "s[0] = torch.nn.Tanh()", "`0`"),
    "new hook": ("torch.nn.ReLU()", "s(torch.ones(2))", "s.register_forward_hook(print)", "`_forward_hooks"),
}  # fmt: skip

IGNORED = {
    "attribute that is not named": ("Plain(rate=1, step=0)", "s.rate", "s.step += 1"),
    "new attribute that is not named": ("Plain(rate=1)", "s.rate", "s.best = 0.9"),
    "slot that is not named": ("Slotted()", "s.rate", "s.unset = 2"),
    "history that is not named": ("Plain(rate=1, losses=[])", "s.rate", "s.losses.append(0.5)"),
    "global that is not named": ("1; step = 0", "s", "step += 1"),
    "global of a function that does not run": ("lambda: step; step = 0", "s", "step += 1"),
    "equal number": ("Plain(rate=1e3)", "s.rate", "s.rate = float('1e3')"),
    "equal tuple": ("Plain(size=(1, (2, 3)))", "s.size", "s.size = tuple([1, tuple([2, 3])])"),
    "evaluation that is over": ("torch.nn.Dropout()", "s(torch.ones(2))", "s.eval(); s.train()"),
    "list that is emptied again": ("[]", "len(s)", "s.append(1); s.pop()"),
    "new entry of a cache": ("functools.cache(lambda n: torch.ones(n)); s(2)", "s(2)", "s(3)"),
    "another environment variable": ("None", "os.environ['WATCHED_RATE']", "os.environ['LATER'] = '2'"),
    "logger": ("logging.Logger('training')", "s.name", "s.isEnabledFor(logging.INFO)"),
    "the global random generators": ("random, np.random", "s", "random.random(); np.random.rand(); torch.rand(1)"),
    "unreadable object that is not named": ("Plain(rate=1, batches=itertools.count())", "s.rate", "next(s.batches)"),
}

BLIND_SPOTS = {
    "generator": ("(n for n in range(9))", "next(s)", "`s`, a generator, whose state cannot be read"),
    "iterator": ("iter([1, 2])", "next(s)", "`s`, a list_iterator, whose state"),
    "counter in an attribute": ("Plain(steps=itertools.count())", "next(s.steps)", "`steps`, a count, whose state"),
    "iterator in a closure": ("(lambda steps: lambda: next(steps))(itertools.count())", "s()", "a count, whose state"),
    "iterator by a computed name": ("Plain(steps_1=itertools.count())", "next(getattr(s, 'steps_' + str(1)))", "a count, whose state"),
    "native queue": ("queue.SimpleQueue()", "s.qsize()", "a SimpleQueue, whose state"),
    "system's randomness": ("random.SystemRandom()", "s.random()", "a SystemRandom, whose state"),
    "array of objects": ("np.array([{}], dtype=object)", "s[0]", "a ndarray, whose state"),
    "memory view": ("memoryview(bytearray(2))", "s[0]", "a memoryview, whose state"),
    "weak proxy": ("weakref.proxy(kept := Plain(rate=1))", "s.rate", "ProxyType, whose state"),
    "huge list": (f"[0] * {snapshot.MAX_VALUES + 1}", "s[0]", "`s` is too large"),
    "huge array": (f"np.zeros({snapshot.MAX_ARRAY_BYTES + 1}, 'uint8')", "s[0]", "`s` is too large"),
}  # fmt: skip

NOTICED_IN_TENSORS = {
    "host number through .data": ("torch.tensor(1.0)", "s.data.fill_(2)"),
    "host number through NumPy": ("torch.tensor(1.0)", "s.numpy()[...] = 2"),
    "other memory": ("torch.ones(4, 4, device=DEVICE)", "s.data = s.data.clone()"),
    "shorter view at the same address": ("torch.ones(4, 4, device=DEVICE)", "s.data = s.data[:2]"),
    "transposed view at the same address": ("torch.ones(4, 4, device=DEVICE)", "s.t_()"),
    "other dtype at the same address": ("torch.ones(4, 4, device=DEVICE)", "s.data = s.data.view(torch.int32)"),
    "frozen weight": ("torch.nn.Parameter(torch.ones(4, device=DEVICE))", "s.requires_grad_(False)"),
}


def each(table):
    return pytest.mark.parametrize("case", table.values(), ids=table)


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    monkeypatch.setenv("WATCHED_RATE", "1")
    yield
    os.environ.pop("LATER", None)


def script_with(value, expression, **names):
    namespace = {"__name__": "script", **names}
    exec(f"{PRELUDE}\ns = {value}\ndef call(): return {expression}", namespace)
    return namespace


def watched(script):
    watcher = Watcher(Snapshot([script["call"]]))
    watcher.run(script["call"])
    return watcher.snapshot


def settled_guard(script):
    """Its first check compares in full, and later ones take a shorter way."""
    guard = StateGuard(watched(script))
    assert guard.first_change() is None and guard.first_change() is None
    return guard


@each(NOTICED)
def test_a_change_is_noticed_and_named(case):
    value, expression, mutation, description = case
    guard = settled_guard(script := script_with(value, expression))
    exec(mutation, script)
    for _ in range(2):
        change = guard.first_change()
        assert change is not None
        assert change.place.describe(change.key).startswith(description)


@each(IGNORED)
def test_what_the_call_cannot_see_is_ignored(case):
    value, expression, mutation = case
    guard = settled_guard(script := script_with(value, expression))
    exec(mutation, script)
    assert guard.first_change() is None


@each(BLIND_SPOTS)
def test_what_cannot_be_read_is_a_blind_spot(case):
    value, expression, cause = case
    script = script_with(value, expression)
    watcher = Watcher(Snapshot([script["call"]]))
    with pytest.raises(Stopped):
        watcher.run(script["call"])
    assert cause in watcher.snapshot.blind_spot()[0]


@each(NOTICED_IN_TENSORS)
def test_a_change_to_a_tensor_is_noticed(case, graph_device):
    value, mutation = case
    script = script_with(value, "2 * s", DEVICE=graph_device)
    guard = TensorGuard(watched(script).tensors, [])
    guard.record()
    assert guard.holds()
    exec(mutation, script)
    assert not guard.holds()


@pytest.mark.parametrize("has_decided_a_kernel", [False, True])
def test_new_values_on_the_gpu_count_only_where_they_have_decided_a_kernel(has_decided_a_kernel, graph_device):
    mask = torch.ones(4, 4, device=graph_device)
    guard = TensorGuard([mask], [mask] if has_decided_a_kernel else [])
    guard.record()
    mask.tril_()
    assert guard.holds() != has_decided_a_kernel


def test_a_host_number_that_is_nan_equals_itself(graph_device):
    guard = TensorGuard([torch.tensor(float("nan"))], [])
    guard.record()
    assert guard.holds()


def test_a_slot_that_the_call_overwrites_can_be_left_out():
    script = script_with("Plain(rate=1, loss=0.5)", "s.rate, s.loss")
    guard = StateGuard(watched(script), skipped={(id(vars(script["s"])), "loss")})
    script["s"].loss = 0.4
    assert guard.first_change() is None
    script["s"].rate = 2
    assert guard.first_change().key == "rate"
