"""`autohalf undo`, straight after a conversion and after the user's own edits."""

import json
import shutil
import textwrap
from pathlib import Path

import pytest

from autohalf.cli import main
from compatibility.stored import RELEASED
from helpers import convert, run, write

ENGINE = """
import torch
from torch import nn
from torch.utils.data import DataLoader

def train(model, data, device):
    optimizer = torch.optim.Adam(model.parameters())
    total = 0
    for x, y in DataLoader(data, 4):
        x = x.to(device)
        y = y.to(device, non_blocking=True)
        out = model(x)
        loss = (out - y).square().mean()
        optimizer.zero_grad(False)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        total += loss.item()
    print(total)
"""
MAIN = """
import torch
from .engine import train
torch.manual_seed(0)
train(torch.nn.Linear(3, 3), [(torch.randn(3), torch.randn(3)) for _ in range(8)], torch.get_default_device())
"""
SCRIPT = ENGINE + MAIN.replace("import torch\nfrom .engine import train\n", "")


def undo(capsys, *arguments):
    capsys.readouterr()
    assert main(["undo", *(arguments or ["train.py"]), "--write", "--json"]) == 0
    return "\n".join(note["message"] for note in json.loads(capsys.readouterr().out)["notes"] if not note["applied"])


def edit(path, *pairs):
    text = Path(path).read_text()
    for old, new in pairs:
        assert old in text
        text = text.replace(old, new)
    Path(path).write_text(text)


def test_a_package_gets_its_bytes_back_and_without_write_nothing_changes(project, capsys):
    write({"tagger/__init__.py": "", "tagger/__main__.py": MAIN, "tagger/engine.py": ENGINE})
    before = {path: path.read_bytes() for path in project.rglob("*.py")}
    assert main(["convert", "-m", "tagger", "--level", "O3", "--whole-step", "--overlap", "--write"]) == 0
    capsys.readouterr()
    assert main(["undo", "-m", "tagger"]) == 0
    assert "-import autohalf" in capsys.readouterr().out and "autohalf" in Path("tagger/engine.py").read_text()
    assert "cannot be reversed" not in undo(capsys, "-m", "tagger")
    assert {path: path.read_bytes() for path in project.rglob("*.py")} == before
    assert main(["undo", "-m", "tagger"]) == 0 and "Nothing to undo" in capsys.readouterr().err


@pytest.mark.parametrize("style", [{"indent": 1}, {}])
def test_a_notebook_gets_its_bytes_back(style, project, capsys):
    head, _, body = SCRIPT.lstrip().partition("\n\n")
    cells = [{"cell_type": "code", "source": text.splitlines(True)} for text in ("%pwd\n" + head, "!ls", body)]
    Path("work.ipynb").write_text(text := json.dumps({"cells": cells, "nbformat": 4}, **style))
    assert main(["convert", "work.ipynb", "--whole-step", "--write"]) == 0
    assert "compute_loss" in Path("work.ipynb").read_text()
    assert "cannot be reversed" not in undo(capsys, "work.ipynb")
    assert Path("work.ipynb").read_text() == text


@pytest.mark.parametrize(
    "name", ["accelerate/bf16", "penalty/fp16", *(f"language_model/{n}" for n in ("default", "O3", "ddp", "fastest"))]
)
def test_what_the_first_release_wrote(name, project, capsys):
    shutil.copy(released := RELEASED / f"scripts/{name}.py", "train.py")
    undo(capsys)
    assert Path("train.py").read_bytes() == released.with_stem("original").read_bytes()


def test_what_cannot_be_reversed_is_named(project, capsys):
    shutil.copy(RELEASED / "scripts/apex/fp16.py", "train.py")
    assert "migration from apex cannot be reversed" in undo(capsys)
    assert Path("train.py").read_text().replace("autohalf.", "") == (RELEASED / "scripts/apex/original.py").read_text()
    shutil.copy(RELEASED / "scripts/language_model/plain.py", "train.py")
    assert "--plain" in undo(capsys)
    write({"train.py": SCRIPT})
    assert main(["convert", "train.py", "--plain", "--write"]) == 0
    assert "git apply -R .autohalf/applied/" in undo(capsys)


def test_later_edits_stay_even_where_no_rule_would_find_the_place(project, capsys):
    edits = [
        ("DataLoader(data, 4)", "[(x[None], y[None]) for x, y in data]"),
        ("torch.optim.Adam(model.parameters())", "torch.optim.Adam(model.parameters(), lr=0.1, foreach=True)"),
        ("    print(total)", "    bias = model.bias.to(device, non_blocking=True)\n    print(total, bias)  # mine"),
        ("model(x)", "[model][0](x).tanh()"),
        (".square()", ".abs()"),
    ]
    write({"train.py": SCRIPT, "expected.py": SCRIPT})
    assert main(["convert", "train.py", "--whole-step", "--dtype", "bf16", "--write"]) == 0
    edit("train.py", *edits)
    edit("expected.py", *edits)
    undo(capsys)
    assert Path("train.py").read_text() == Path("expected.py").read_text()


def test_an_edited_function_stays_and_trains_the_same(project, capsys):
    write({"train.py": SCRIPT})
    expected = run().stdout
    convert(whole_step=True, dtype="bf16")
    edit("train.py", ("return out, loss", "return out, loss * 1"))
    undo(capsys)
    assert "autohalf" not in Path("train.py").read_text() and run().stdout == expected


@pytest.mark.parametrize(
    ("edited", "restored"),
    [
        ("x = autohalf.not_known_yet(a or b, 1).c", "x = (a or b).c"),
        ("x = autohalf.loader(\n    DataLoader(d),\n)", "x = DataLoader(d)"),
        ("x = autohalf.fuse(  # why\n    a\n)", "x = (  # why\na)"),
        ("x = autohalf.sharded(\n    a\n    + b\n)", "x = (a\n    + b)"),
        ("autohalf.backward(\n    a + b,\n)", "(a + b).backward()"),
        ("with torch.no_grad(), autohalf.autocast():\n    f()", "with torch.no_grad():\n    f()"),
        ("with autohalf.autocast(), torch.no_grad():\n    f()", "with torch.no_grad():\n    f()"),
        ("with autohalf.autocast():  # here\n    f()\n    g()", "# here\nf()\ng()"),
        ("if a:\n    t = autohalf.settled(t)\n    u = autohalf.sync_items(u)", "if a:\n    pass"),
        ("t = autohalf.sync_items(t); print(t)", "print(t)"),
        ("t = autohalf.sync_items(t)  # now", "# now"),
        ("print(autohalf.sync_items(t) / 2)", "print(t / 2)"),
        ("autohalf.grad(a, b)\nautohalf.grad(c, d)", "import torch\ntorch.autograd.grad(a, b)\ntorch.autograd.grad(c, d)"),
        (
            "@autohalf.whole_step\ndef f(x):  # one\n    y = x\n    return y  # two\n\n\ny = f(x)  # three",
            "# one\ny = x\n# two\n# three",
        ),
        ("autohalf.backward(a)\nprint(autohalf.report())", "import autohalf\na.backward()\nprint(autohalf.report())"),
    ],
)  # fmt: skip
def test_calls_that_the_user_or_a_formatter_has_rewritten(edited, restored, project, capsys):
    Path("train.py").write_text(f"import autohalf\n\nautohalf.configure(level=args.level)\n{edited}\n")
    undo(capsys)
    assert Path("train.py").read_text() == f"{restored}\n"


def test_a_cast_that_the_user_wrote_keeps_its_settings_and_its_loss_scaling(project, capsys):
    text = """\
        import autohalf
        autohalf.configure(dtype="fp16")
        autohalf.attach(model)
        autohalf.backward(model(x))
    """
    write({"train.py": text})
    assert "autohalf.backward stays, since autohalf.attach needs it" in undo(capsys)
    assert Path("train.py").read_text() == textwrap.dedent(text)


def test_an_import_that_a_linter_has_removed_is_not_relied_on(project, capsys):
    imported = "from torch.nn.utils import clip_grad_norm_ as clip_to_a_length_of_at_most_this_much\n"
    write({"train.py": imported + SCRIPT.replace("torch.nn.utils.clip_grad_norm_", imported.split()[-1])})
    expected = run().stdout
    convert()
    edit("train.py", (imported, ""))
    undo(capsys)
    assert run().stdout == expected
