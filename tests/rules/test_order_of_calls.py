"""Deferred reads, overlapped copies, logits and lifted steps: the script prints exactly what it printed before."""

import textwrap

import pytest

from helpers import convert, run, write

SCRIPT = """
import torch
import torch.nn.functional as F
torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
net, y = torch.nn.Linear(3, 2).to(device), torch.tensor([0, 1, 1, 0]).to(device)
total, count, history = 0, 0, []
for epoch in range(2):
    for step in range(25):
        x = torch.randn(4, 3).to(device)
        out = net(x)
        loss = F.cross_entropy(out, y)
        loss.backward()
{body}
print(total, count, history)"""
DEFERRED = [
    "total += loss.item()",
    "total += loss.item() * len(x) / 3 + 1\ncount += (out.argmax(1) == y).sum().item()",
    "total += loss.item()\nif step % 7 == 0:\n    print(step, total > 2, type(total))\n    total = 0",
    "total += loss.item()\nif step == 20:\n    total /= 2\n    break",
    "history.append(loss.item())\nif step % 9 == 0:\n    print(max(history[-3:]))",
    "if step % 2: total += loss.item()\nelse: total += 1.5",
]
WAITING = {
    "read at every step": "total += loss.item()\nprint(total)",
    "waits at every step anyway": "total += loss.item()\nprint(loss.item())",
    "not a plain local": "total += loss.item()\ndef show(): return total",
    "pinned memory of its own": "total += loss.item()\nstage = torch.empty(3, pin_memory=True)",
    "always set before": "if epoch > 5: extra = 0\nfor _ in range(2):\n    net(x).sum().backward()\n    if epoch > 5: extra += loss.item()",
    "not just added": "net.last = loss.item()",
}


def write_script(body):
    write({"train.py": SCRIPT.format(body=textwrap.indent(body, " " * 8))})


@pytest.mark.parametrize("body", DEFERRED)
def test_every_printed_value_stays(body, project):
    write_script(body)
    original, expected = (project / "train.py").read_text(), run().stdout
    settings = {"level": "O0", "overlap": True, "whole_step": True}
    convert(**settings)
    converted = (project / "train.py").read_text()
    assert ".item()" not in converted and "async_copy(torch.randn(4, 3))" in converted and "compute_loss" in converted
    assert run().stdout == expected and not convert(**settings).changes
    convert(rules=())
    assert (project / "train.py").read_text() == original


@pytest.mark.parametrize("reason", WAITING)
def test_a_wait_that_has_to_stay_gets_a_note(reason, project):
    write_script(WAITING[reason])
    notes = [note for note in convert().notes if note.rule == "deferred-reads"]
    assert reason in notes[0].message and not any(note.applied for note in notes)
    assert "async_item" not in (project / "train.py").read_text()


def test_a_read_that_is_added_after_conversion_is_settled_by_the_next_one(project):
    write_script("total += loss.item()\npass")
    convert()
    script = project / "train.py"
    script.write_text(script.read_text().replace("pass", "print(total)"))
    convert()
    assert "async_item" not in script.read_text() and "sync_items" not in script.read_text()


@pytest.mark.parametrize(
    ("body", "fused"),
    [
        ("count += int((out.argmax(1) == y).sum()) + out.size(0)", True),
        ("out = None", True),
        ("history.append(out)", False),
        ("out[0] = 0", False),
        ("out *= 2", False),
        ("out.view(-1).zero_()", False),
        ("def show(): print(out)", False),
    ],
)
def test_logits_stay_in_16_bits_only_where_they_are_just_read(body, fused, project):
    write_script(body)
    convert()
    assert ("autocast(logits=True)" in (project / "train.py").read_text()) == fused
    convert(rules={"cast-training", "loss-scaling"})
    assert "autohalf.autocast():" in (project / "train.py").read_text()


def test_a_loss_is_lifted_although_its_backward_pass_has_a_condition(project):
    write({"train.py": SCRIPT.format(body="").replace("loss.backward()", "if epoch:\n            loss.backward()")})
    convert(whole_step=True)
    assert "        out, loss = compute_loss(net, x, y)" in (project / "train.py").read_text().splitlines()


def test_a_lifted_step_returns_what_it_assigns_and_notes_keep_their_lines(project):
    write_script("print(out.shape)")
    convert(whole_step=True)
    lines = (project / "train.py").read_text().splitlines()
    assert "        out, loss = compute_loss(net, x, y)" in lines
    note = next(note for note in convert(whole_step=True).notes if note.rule == "loss-scaling")
    assert lines[note.line - 1].strip() == "autohalf.backward(loss)"


@pytest.mark.parametrize(
    ("body", "settings", "outcome"),
    [
        (
            "torch.multiprocessing.Process(target=print, args=(net, net.parameters()))",
            {"level": "O3"},
            "O2 instead of O3",
        ),
        ("torch.utils.dlpack.to_dlpack(x)", {"level": "O3"}, "O2 instead of O3"),
        ("loss.backward(retain_graph=True)", {"compile": "whole"}, "nothing is compiled"),
    ],
)
def test_a_hazard_takes_a_setting_back(body, settings, outcome, project):
    write_script(body)
    conversion = convert(**settings)
    assert any(outcome in note.message and note.line == 13 for note in conversion.notes)
    assert conversion.recipe.level != "O3" and conversion.recipe.compile == "off"
