import contextlib
import random
import sys
import types

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import autohalf
from autohalf.runtime.core.state import runtime
from autohalf.runtime.script_code.lifted_calls import check_names, unread_results
from code_samples import SCOPES, chance, execute, indented, programs

LIFTED = """\
@whole_step
def compute_loss(model, x):
    logits = model(x)
    loss = abs(logits)
    return {0}
{0} = compute_loss(model, x)"""
NEW, OLD = LIFTED.format("logits, loss"), LIFTED.format("loss")
DROPPED = object()


def loop(lifted, below="pass", before="pass", after="pass"):
    return f"model, logits = float, 0\n{before}\nfor x in range(3):\n{indented(lifted)}\n    str(loss)\n{indented(below)}\n{after}"


def observe(text, scope, **names):
    """The positions that were dropped, and the notes."""
    dropped = set()
    runtime.log.notes.clear()

    def whole_step(function):
        def call(*args):
            check_names(function, sys._getframe(1))
            dropped.update(unread := unread_results(function, sys._getframe(1)))
            result = function(*args)
            return tuple(DROPPED if at in unread else item for at, item in enumerate(result)) if unread else result

        return call

    torch = types.SimpleNamespace(no_grad=contextlib.nullcontext, eval=int)
    execute(text, scope, whole_step=whole_step, torch=torch, **names)
    return dropped, "\n".join(autohalf.report()["notes"])


@pytest.mark.parametrize("scope", SCOPES)
@pytest.mark.parametrize(
    "edit",
    [
        {},
        {"below": "del logits"},
        {"below": "logits = 1\nstr(logits)"},
        {"after": "with torch.no_grad():\n    logits = model(1)\nstr(logits)"},
        {"before": "def evaluate(logits): return logits"},
        {"before": "torch.eval(), vars(torch)"},
        {"before": "\n".join(f"v{n} = {n}.5" for n in range(300))},
    ],
    ids=lambda edit: str(edit)[:50],
)
def test_a_result_that_nothing_reads_is_found(edit, scope):
    assert observe(loop(NEW, **edit), scope) == ({0}, "")


@pytest.mark.parametrize("scope", SCOPES)
@pytest.mark.parametrize(
    "edit",
    [
        {"below": "loss = loss + logits"},
        {"below": "logits += 1"},
        {"after": "str(logits)"},
        {"after": "[logits for _ in range(2)]"},
        {"after": "[logits for logits in range(2)], logits"},
        {"before": "show = lambda: logits"},
        {"after": "class Result: last = logits"},
        {"after": "with contextlib.suppress(KeyError):\n    logits = model(1)\nstr(logits)"},
        {"after": "try:\n    logits = model(1)\nfinally:\n    str(logits)"},
        {"below": "eval('logits')"},
        {"below": "locals()"},
        {"below": "vars()"},
        {"before": "frame = sys._getframe()"},
    ],
    ids=str,
)
def test_a_result_that_may_be_read_is_kept(edit, scope):
    assert observe(loop(NEW, **edit), scope) == (set(), "")


@pytest.mark.parametrize("names", [{"__name__": "helper"}, {"__file__": "kernel.py"}])
def test_globals_that_outlive_the_code_are_kept(names):
    assert observe(loop(NEW), "script", **names)[0] == set()
    assert observe(loop(NEW), "function", **names)[0] == {0}


@pytest.mark.parametrize("scope", SCOPES)
def test_the_result_of_another_call_is_not_taken_for_the_functions(scope):
    text = loop(NEW.replace("compute_loss(model, x)", "@").replace("def @", "def compute_loss(model, x)"))
    assert observe(text.replace("= @", "= max(map(compute_loss, [model], [x]))"), scope)[0] == set()


@pytest.mark.parametrize("scope", SCOPES)
@pytest.mark.parametrize(
    ("text", "words"),
    [
        (loop(OLD, "loss = loss + logits"), "does not see the logits"),
        (loop(OLD, before="show = lambda: logits"), "does not see the logits"),
        (loop(OLD, "'{logits}'.format(**locals())"), "does not see the logits"),
        (loop(NEW.replace("    return", "    z = 2\n    return"), "str(z)", "z = 0"), "does not see the z"),
        (loop(NEW.replace("abs(logits)", "penalty()"), before="penalty = lambda: logits"), "the logits here is not"),
        (loop(NEW.replace("abs(logits)", "hooks[0]()"), before="hooks = [lambda: logits]"), "the logits here is not"),
        (loop(f"try:\n{indented(NEW)}\nexcept KeyError:\n    str(logits)"), "after an exception"),
        (loop(NEW.replace("abs(logits)", "eval('logits')")), "eval sees the variables of compute_loss"),
    ],
    ids=lambda value: "" if "\n" in value else value,
)
def test_a_name_that_has_changed_its_meaning_gets_one_note(text, words, scope):
    [note] = observe(text, scope)[1].splitlines()
    assert words in note and note.startswith("train.py:")


@pytest.mark.parametrize("scope", SCOPES)
@pytest.mark.parametrize(
    "text",
    [
        loop(OLD),
        loop(OLD, "eval('x'), 'logits are fine'"),
        loop(OLD, after="with contextlib.nullcontext():\n    logits = model(1)\nstr(logits)"),
        loop(OLD, after="[logits for logits in range(2)]"),
        loop(NEW, "show()", before="show = lambda: logits"),
        loop(f"try:\n{indented(OLD)}\nexcept KeyError:\n    str(loss)"),
    ],
    ids=lambda _: "",
)
def test_an_earlier_releases_script_that_worked_gets_no_note(text, scope):
    assert observe(text, scope)[1] == ""


@settings(max_examples=100)
@given(programs([NEW, NEW, "see(logits)", "see(loss)", "logits = 0", "loss = 0"]), st.sampled_from(SCOPES))
def test_no_program_sees_a_dropped_result(program, scope):
    seen = []
    for seed in range(4):
        with contextlib.suppress(KeyError):
            names = chance(random.Random(seed))
            text = f"logits = loss = x = 0\nmodel = lambda x: trip() or 1\n{program}"
            observe(text, scope, see=seen.append, **names)
    assert DROPPED not in seen
