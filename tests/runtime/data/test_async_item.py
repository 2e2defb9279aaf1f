import copy
import math
import operator
import pickle
import threading

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import autohalf
from autohalf.runtime.data.pending_number import Pending, plain
from helpers import events

NUMBERS = st.booleans() | st.integers(-9, 9) | st.floats(-9, 9)
UNARY = [bool, int, float, complex, hash, str, repr, abs, round, operator.neg, operator.invert, operator.index]
UNARY += [math.floor, math.isnan, "{:.2f}".format, copy.deepcopy, lambda n: pickle.loads(pickle.dumps(n))]
UNARY += [lambda n: round(n, 1), lambda n: n.real, lambda n: np.mean([n, 1]), np.isfinite, lambda n: np.float32(2) * n]
BINARY = [getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "or_", "iadd")]
BINARY += [operator.eq, operator.lt, operator.ge, divmod]


def outcome(operation, *operands):
    try:
        result = operation(*operands)
    except (TypeError, ArithmeticError) as error:
        return type(error)
    return repr(plain(result))


@settings(max_examples=60)
@given(NUMBERS, NUMBERS)
def test_a_pending_number_gives_what_the_number_gives(a, b):
    for operation in UNARY:
        assert outcome(operation, Pending(lambda: a)) == outcome(operation, a)
    for operation in BINARY:
        for operands in ((Pending(lambda: a), b), (a, Pending(lambda: b)), (Pending(lambda: a), Pending(lambda: b))):
            assert outcome(operation, *operands) == outcome(operation, a, b)


def gather(values):
    total, history = 0, []
    for value in values:
        total += autohalf.async_item(value) * 2
        history.append(autohalf.later(value))
    total = autohalf.sync_items(total)
    history = autohalf.settled(history)
    return total, history


def test_threads_gather_their_own_numbers_without_waiting(device):
    autohalf.configure(level="O0")
    rows, results = torch.randn(4, 200, device=device), {}
    threads = [threading.Thread(target=lambda n=n: results.update({n: gather(rows[n])})) for n in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for n, row in enumerate(rows.tolist()):
        assert results[n] == (pytest.approx(2 * sum(row)), row) and {*map(type, results[n][1])} == {float}
    assert events()["deferred reads"] and not autohalf.report()["notes"]


def test_a_read_that_is_kept_is_a_plain_number_with_a_note(device):
    autohalf.configure(level="O0")
    kept = autohalf.async_item(torch.ones((), device=device))
    assert type(kept) is float and "it waits for the GPU" in autohalf.report()["notes"][0]
