"""A converted script prints what its original prints, also once both have been edited alike."""

import json
import shutil
import textwrap
from pathlib import Path

import pytest

from autohalf.common.errors import CommandError
from helpers import ROOT, convert, declined, run, write

HEAD = """\
import contextlib, json, time
import torch
import torch.nn.functional as F
torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
net, x, y = torch.nn.Linear(3, 2).to(device), torch.randn(4, 3).to(device), torch.tensor([0, 1, 1, 0]).to(device)
opt = torch.optim.SGD(net.parameters(), 0.1)
def risky(step):
    if step == 3:
        raise KeyError
    return 0
"""
FORWARD = "out = net(x)\nloss = F.cross_entropy(out, y)"
SETTINGS = {"level": "O0", "whole_step": True}
SCRIPT = Path("train.py")


def indented(text):
    return textwrap.indent(text, "    ")


def loop(forward=FORWARD, end="pass"):
    body = f"{forward}\npass  # below\nopt.zero_grad()\nloss.backward()\nopt.step()\n{end}\npass  # last"
    return f"for step in range(6):\n{indented(body)}"


def in_main(text):
    return f"def main():\n{indented(text)}\nmain()"


def converted_alike(text, edit=("", ""), **settings):
    """The conversion, and the run of the converted script after the edit."""
    SCRIPT.write_text(f"{HEAD}{text}\n".replace(*edit))
    expected = run().stdout
    SCRIPT.write_text(f"{HEAD}{text}\n")
    conversion = convert(**SETTINGS | settings)
    assert not convert(**SETTINGS | settings).changes
    SCRIPT.write_text(SCRIPT.read_text().replace(*edit))
    outcome = run()
    assert outcome.stdout == expected != ""
    return conversion, outcome


REPORT = "\nprint(loss.item())"
PENALISED = loop(f"{FORWARD} + penalty()") + REPORT
STAY_IN_PLACE = [
    ("may read out while", in_main(f"out = x\npenalty = lambda: out.square().mean()\n{PENALISED}")),
    ("may read out while", f"out = x\ndef penalty(): return out.square().mean()\n{PENALISED}"),
    ("without naming", f"out = x\ndef penalty(): return globals()['out'].square().mean()\n{PENALISED}"),
    (
        "may assign scale",
        "scale = 1\ndef penalty():\n    global scale\n    scale += 1\n    return 0\n"
        + loop(f"{FORWARD} * (penalty() + scale)")
        + REPORT,
    ),
    (
        "after an exception",
        in_main(
            f"out = x\ntry:\n{indented(loop(FORWARD + ' + risky(step)'))}\nexcept KeyError:\n    print(out.tolist())"
        ),
    ),
    (
        "after an exception",
        f"with contextlib.suppress(KeyError):\n{indented(loop(FORWARD + ' + risky(step)'))}\nprint(out.tolist())",
    ),
    ("without naming", in_main(loop(end="print(sorted(locals()))"))),
]


@pytest.mark.parametrize(("reason", "text"), STAY_IN_PLACE, ids=lambda value: "" if "\n" in value else value)
def test_lines_stay_in_place_where_moving_them_would_show(reason, text, project):
    assert reason in declined(converted_alike(text)[0]) and "compute_loss" not in SCRIPT.read_text()


@pytest.mark.parametrize(
    ("text", "edit"),
    [
        (in_main(f"out = x\n{loop()}{REPORT}"), ("pass  # below", "loss = loss + out.logsumexp(-1).square().mean()")),
        (in_main(loop(end="print(eval('out').tolist())\ndel out")), ("", "")),
        (
            f"def show(): print(loss.item())\ntry:\n{indented(loop(FORWARD + ' + risky(step)'))}\nexcept KeyError:\n    show()",
            ("", ""),
        ),
    ],
    ids=["z-loss", "eval and del", "only the loss is seen"],
)
def test_lifted_lines_hand_back_every_name(text, edit, project):
    expected = converted_alike(text, edit)[1].stdout
    assert "out, loss = compute_loss(" in SCRIPT.read_text() and run(AUTOHALF="off").stdout == expected


TOTAL = "total = 0\n" + loop(end="total += loss.item()") + "\nprint(total)"
LOSSES = "losses = []\n" + loop(end="losses.append(loss.item())") + "\nprint(losses)"
SAVE = "torch.save(losses, 'losses.pt'); print(json.dumps(torch.load('losses.pt', weights_only=True)))"


@pytest.mark.parametrize(
    ("text", "edit"),
    [
        (TOTAL, ("pass  # last", "print(total > 1e3, json.dumps(total))")),
        (in_main(LOSSES), ("pass  # last", SAVE)),
        (in_main(LOSSES), ("losses = []", "losses = []; log = {'a': losses}; show = lambda: json.dumps(log)")),
        (TOTAL, ("pass  # below", "seen = out.to('cpu', non_blocking=True)")),
    ],
    ids=["comparison", "checkpoint", "alias", "download"],
)
def test_a_read_waits_again_once_an_edit_needs_it(text, edit, project):
    assert converted_alike(text, edit)[1].stderr.count("no deferred .item()") == 1


def guarded(manager):
    body = indented(loop(end="losses.append(loss.item())\nrisky(step)"))
    return in_main(f"losses = []\n{manager.format(body)}\n{SAVE}")


@pytest.mark.parametrize(
    "text",
    [
        guarded("with contextlib.suppress(KeyError):\n{}"),
        in_main(f"try:\n{indented(TOTAL)}\nfinally:\n    print('done')"),
        TOTAL.replace("pass  # last", "if step == 4:\n        started = time.time()"),
    ],
    ids=["swallowed", "finally", "clock"],
)
def test_reads_stay_deferred_where_a_line_can_settle_them(text, project):
    assert not converted_alike(text)[1].stderr and "async_item(loss)" in SCRIPT.read_text()


FETCH = "def fetch(t, to):\n    return t.to(to, non_blocking=True)\n"


@pytest.mark.parametrize(
    ("reason", "text"),
    [
        ("another name", LOSSES.replace("losses = []", "losses = log = []")),
        ("not a plain local", in_main(f"show = lambda: total\n{TOTAL}")),
        ("leave losses unsettled", guarded("try:\n{}\nexcept KeyError:\n    pass")),
        ("without naming", TOTAL.replace("pass  # last", "eval('total')")),
        ("copy to the host", FETCH + TOTAL.replace("pass  # below", "fetch(out, torch.device('cpu'))")),
        ("copy to the host", TOTAL.replace("pass  # below", "buffer.copy_(out, non_blocking=True)")),
        ("pinned memory", f"buffers = [x.pin_memory() for _ in range(2)]\n{TOTAL}"),
        ("reads a clock", "def lap(): return time.perf_counter()\n" + TOTAL.replace("pass  # last", "lap()")),
    ],
    ids=lambda value: "" if "\n" in value else value,
)
def test_a_wait_that_is_needed_stays(reason, text, project):
    SCRIPT.write_text(f"{HEAD}{text}\n")
    assert reason in declined(convert()) and "async_item" not in SCRIPT.read_text()


@pytest.mark.parametrize(
    "choice", ["pass", "device = 'cpu'\nif torch.cuda.is_available(): device = 'cuda'", "device = torch.device('cpu')"]
)
def test_a_batch_on_its_way_to_the_model_needs_no_wait(choice, project):
    batches = TOTAL.replace("step in range(6):", "x in torch.utils.data.DataLoader(rows):\n    x = x.to(device)")
    SCRIPT.write_text(f"{HEAD}{choice}\n{batches}\n")
    convert()
    assert "async_item(loss)" in SCRIPT.read_text()


@pytest.mark.parametrize(("cell", "is_deferred"), [(LOSSES, False), (in_main(LOSSES), True)], ids=["global", "local"])
def test_a_stopped_cell_leaves_only_plain_numbers(cell, is_deferred, project):
    cells = [{"cell_type": "code", "metadata": {}, "outputs": [], "source": text} for text in (HEAD, cell)]
    write({"train.ipynb": json.dumps({"cells": cells, "metadata": {}, "nbformat": 4, "nbformat_minor": 4})})
    assert ("other cells can read losses" in declined(convert("train.ipynb"))) != is_deferred
    assert ("async_item" in Path("train.ipynb").read_text()) == is_deferred


def test_an_earlier_releases_script_runs_and_is_brought_up_to_date(project):
    attention = "out = net((x @ x.T).softmax(-1) @ x.to(device))"
    original = f"{HEAD}{TOTAL.replace('out = net(x)', attention)}\n"
    SCRIPT.write_text(original)
    expected = run().stdout
    convert(**SETTINGS, overlap=True)
    old = new = SCRIPT.read_text()
    names = {"async_item": "later", "sync_items": "settled", "attention_query": "queries", "async_copy": "overlapped"}
    for today, earlier in {**names, "out, loss": "loss"}.items():
        assert today in old
        old = old.replace(today, earlier)
    SCRIPT.write_text(old)
    outcome = run()
    assert float(outcome.stdout) == pytest.approx(float(expected), rel=1e-4) and not outcome.stderr
    for text, settings in ((new, {**SETTINGS, "overlap": True}), (original, {"rules": ()})):
        SCRIPT.write_text(old)
        convert(**settings)
        assert SCRIPT.read_text() == text


WATCHER = """
import runpy, sys
import autohalf
from autohalf.runtime.script_code.lifted_calls import check_names, unread_results
unread = set()
def whole_step(function):
    def call(*args):
        check_names(function, sys._getframe(1))
        unread.add(tuple(unread_results(function, sys._getframe(1))))
        return function(*args)
    return call
autohalf.whole_step = whole_step
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
print(unread, autohalf.report()["events"]["deferred reads"] > 0, autohalf.report()["notes"])
"""


@pytest.mark.parametrize(
    "command", ["gpt2.py --steps 2 --batch-size 1", "bert_mrpc.py --epochs 1 --batch-size 1024"], ids=["gpt2", "bert"]
)
def test_the_samples_drop_their_logits_and_defer_their_reads(command, project):
    for path in (ROOT / "samples").glob("*.py"):
        shutil.copy(path, ".")
    write({"watch.py": WATCHER})
    convert(command.split()[0], **SETTINGS)
    assert run("watch.py", *command.split(), "--small").stdout.endswith("{(0,)} True []\n")


@pytest.mark.parametrize(
    "binding",
    [
        "match 1:\n    case autohalf: pass",
        "match {}:\n    case {**autohalf}: pass",
        "try: risky(3)\nexcept KeyError as autohalf: pass",
        "async def autohalf(): pass",
        "risky(0)\nfrom settings import *",
        "def report():\n    import autohalf",
    ],
)
def test_any_other_binding_of_our_name_keeps_its_meaning(binding, project):
    write({"settings.py": "autohalf = True"})
    converted_alike(f"{binding}\n{TOTAL}")


@pytest.mark.parametrize("path", ["autohalf.py", "autohalf/__init__.py"])
def test_a_file_that_would_be_imported_in_our_place_is_named(path, project):
    write({"train.py": HEAD + TOTAL, path: ""})
    with pytest.raises(CommandError, match=r"would load autohalf(\.py)? instead"):
        convert()
    assert convert(plain=True).changes


def test_a_variable_that_hides_our_import_is_named(project):
    write({"train.py": f"import autohalf\ndef f(autohalf): pass\n{HEAD}{TOTAL}"})
    with pytest.raises(CommandError, match="train.py:2: autohalf is also"):
        convert()


def test_a_self_documenting_field_prints_what_it_printed(project):
    fields = [
        'print(f"{net(x.to(device)).shape=} {step=}")',
        'print(f"{ (torch.nn.utils.clip_grad_norm_(net.parameters(), 9)) = :.2f}")',
        'print(f\'{x.to({"a": device}["a"]).shape=!s:>20}, {x.to(device).ndim + x.to(device).ndim=}\')',
    ]
    converted_alike(loop(end="\n".join(fields)), overlap=True)
    assert SCRIPT.read_text().count("async_copy") == 4 and "autohalf.clip_grad_norm_" in SCRIPT.read_text()
