"""--float8 reaches the configure line, or a note says why it does not."""

import json
import types

import pytest

from autohalf import cli
from autohalf.cli.arguments import parsers
from autohalf.cli.target import target_of
from autohalf.cli.tune import _about_float8
from autohalf.tuning.candidates import stock
from autohalf.tuning.candidates.space import Space
from autohalf.tuning.measurement import Measurement
from helpers import write

SCRIPT = """
    import torch

    model = torch.nn.Linear(8, 8)
    optimizer = torch.optim.Adam(model.parameters())
    for x in torch.utils.data.DataLoader(torch.randn(64, 8), batch_size=8):
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
"""


@pytest.fixture
def convert(project, capsys):
    write({"train.py": SCRIPT})

    def run(*flags):
        assert cli.main(["convert", "train.py", "--write", "--json", *flags]) == 0
        notes = json.loads(capsys.readouterr().out)["notes"]
        return (project / "train.py").read_text(), "\n".join(note["message"] for note in notes)

    return run


def test_it_implies_compiling_unless_the_script_has_its_own_choice(convert):
    assert "float8" not in convert()[0]
    text, notes = convert("--float8")
    assert "float8=True" in text and 'compile="blocks"' in text and "float8 changes the arithmetic" in notes
    assert "float8" not in convert("--no-float8", "--compile", "whole")[0]
    text = convert("--float8")[0]
    assert "float8=True" in text and 'compile="whole"' in text


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["--plain"], "it needs autohalf's runtime"),
        (["--fsdp"], "a sharded model"),
        (["--dtype", "fp16"], "it needs bf16"),
        (["--level", "O0"], "it needs autohalf's mixed precision"),
        (["--compile", "off"], "it needs --compile"),
        (["--micro-batches", "2"], "it needs --compile"),
    ],
)
def test_it_is_left_out_where_it_cannot_work(flags, reason, convert):
    text, notes = convert("--float8", *flags)
    assert "float8" not in text and "compile" not in text and f"float8 is left out: {reason}" in notes


@pytest.mark.parametrize("is_pinned", [True, False])
def test_the_tuner_has_it_only_as_a_pin(is_pinned, project, monkeypatch):
    write({"train.py": SCRIPT})
    monkeypatch.setattr("autohalf.cli.target.begin_importing_torch", lambda request: None)
    arguments = parsers()[0].parse_args(["tune", "train.py", *["--float8"] * is_pinned])
    arguments.script_arguments = []
    converter, request, *_ = target_of(arguments)
    original = Measurement(device="H100", native_bf16=True, has_adam=True)
    space = Space.of(request.base, original, converter, {}, is_tight=False, pinned=request.pinned)
    recipes = [space.candidate(space.defaults() | change).recipe for change in [{}, *space.changes()]]
    assert {recipe.float8 for recipe in recipes if recipe.level != "O0" and recipe.dtype == "bf16"} == {is_pinned}
    assert isinstance(stock.candidate(converter, request, original), str) == is_pinned


def test_the_verdict_goes_by_what_ran():
    def verdict(events):
        return _about_float8(types.SimpleNamespace(measurement=Measurement(runtime={"events": events})))

    assert "CHANGES THE ARITHMETIC" in verdict({"models in float8": 1})
    assert "the winner ran without it" in verdict({})
