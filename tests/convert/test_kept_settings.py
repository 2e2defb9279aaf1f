"""Converting a converted script with other flags."""

import json
from pathlib import Path

import pytest

from autohalf.cli import main
from autohalf.convert.conversion import Converter
from autohalf.recipe import Recipe
from helpers import write

SCRIPT = """
import torch
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.Adam(model.parameters())
for x in batches:
    loss = model(x).sum()
    loss.backward()
"""
OWN_AMP = SCRIPT.replace("    loss = ", "    with torch.autocast('cuda'):\n        loss = ")
TUNED = "--level O3 --dtype bf16 --graphs --compile blocks --workers 2 --loss-scale 8 --black-list exp,sum"
AS_TUNED = dict(level="O3", dtype="bf16", graphs=True, compile="blocks", workers=2, loss_scale=8, black_list=("exp", "sum"))  # fmt: skip # noqa: C408


def converted(flags, capsys):
    assert main(["convert", "train.py", "--write", "--json", *flags.split()]) == 0
    notes = json.loads(capsys.readouterr().out)["notes"]
    return Converter("train.py").earlier_recipe(), "\n".join(note["message"] for note in notes)


@pytest.mark.parametrize(
    ("flags", "changed"),
    [
        ("--dtype fp16", {"dtype": "fp16"}),
        ("--no-graphs --compile off", {"graphs": False, "compile": "off"}),
        ("--workers auto --loss-scale dynamic", {"workers": None, "loss_scale": None}),
        ("--black-list=", {"black_list": ()}),
        ("--white-list exp", {"white_list": ("exp",), "black_list": ("sum",)}),
        ("--micro-batches 2", {"micro_batches": 2, "level": "O2", "graphs": False, "compile": "off"}),
    ],
)
def test_a_new_flag_keeps_the_rest_and_each_change_is_named(flags, changed, project, capsys):
    write({"train.py": SCRIPT})
    converted(TUNED, capsys)
    recipe, notes = converted(flags, capsys)
    assert recipe == Recipe(**AS_TUNED | changed)
    assert all(f"{name} from " in notes for name in changed)


def test_reset_starts_from_the_defaults(project, capsys):
    write({"train.py": SCRIPT})
    converted(TUNED, capsys)
    assert converted("--reset --level O0 --tf32", capsys)[0] == Recipe(level="O0", tf32=True, graphs=True)
    assert converted("--dtype bf16", capsys)[0] == Recipe(dtype="bf16", tf32=True, graphs=True)
    Path("train.py").write_text(Path("train.py").read_text().replace("tf32=True", "tf32=args.fast"))
    assert main(["convert", "train.py", "--graphs"]) == 1 and "unreadable settings" in capsys.readouterr().err
    assert converted("--reset", capsys)[0] == Recipe(graphs=True, adapt=True)


@pytest.mark.parametrize(
    ("flags", "settings"),
    [
        ("", {"graphs": True, "adapt": True}),
        ("--no-graphs", {"adapt": True}),
        ("--no-adapt", {"graphs": True}),
        ("--level O1", {"graphs": True}),
        ("--compile blocks", {"graphs": True, "compile": "blocks"}),
        ("--micro-batches 2", {"micro_batches": 2}),
    ],
)
def test_a_first_conversion_adapts_unless_told_how_to_run(flags, settings, project, capsys):
    write({"train.py": SCRIPT})
    assert converted(flags, capsys)[0] == Recipe(**settings)


@pytest.mark.parametrize(
    ("flags", "is_lifted"), [("--unpad", True), ("--chunk-loss", True), ("--unpad --no-whole-step", False)]
)
def test_skipping_work_takes_the_loss_along(flags, is_lifted, project, capsys):
    write({"train.py": SCRIPT})
    assert converted(flags, capsys)[0].whole_step == is_lifted


def test_a_script_that_was_converted_without_graphs_stays_so(project, capsys):
    write({"train.py": SCRIPT})
    converted("--no-graphs --no-adapt", capsys)
    assert converted("", capsys)[0] == Recipe()


def test_a_stated_level_takes_over_unless_the_precision_is_to_stay(project, capsys):
    write({"train.py": OWN_AMP})
    converter = Converter("train.py")
    assert converter.recipe_for({"level": "O2"}) == Recipe(level="O2", takeover=True)
    assert converter.recipe_for({"level": "O0"}) == Recipe(level="O0")
    assert converter.recipe_for({}) == Recipe()
    recipe = converted("--level O2 --keep-precision", capsys)[0]
    assert (recipe.level, recipe.takeover) == ("O0", False)
    write({"train.py": SCRIPT})
    expected = Recipe(level="O2", graphs=True)
    assert converted("--level O2", capsys)[0] == converted("--keep-precision", capsys)[0] == expected
