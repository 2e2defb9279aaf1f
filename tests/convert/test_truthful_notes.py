"""What `convert` says about paths and commands that the conversion would not reach."""

import pytest

from helpers import convert, write

SCRIPT = """
import torch
def main():
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters())
    for x in batches:
        loss = model(x).sum()
        loss.backward()
        optimizer.step()
main()
"""
INFERENCE = "import torch\nmodel = torch.nn.Linear(2, 2)\nwith torch.no_grad():\n    model(x)\n"
BARE_TENSORS = SCRIPT.replace("model(x)", "(x @ weights)")


def notes_of(rule, script="train.py", **settings):
    return [note for note in convert(script, **settings).notes if note.rule == rule]


@pytest.mark.parametrize(
    ("script", "settings", "rule", "reason"),
    [
        (SCRIPT, {}, "cuda-graphs", None),
        (SCRIPT, {}, "stored-weights", None),
        (INFERENCE, {}, "cuda-graphs", "the script has none"),
        (BARE_TENSORS, {}, "cuda-graphs", "no training pass"),
        (SCRIPT.replace("Adam", "SGD"), {}, "stored-weights", "Adam or AdamW"),
        (SCRIPT, {"dtype": "fp16"}, "stored-weights", "needs bf16"),
        (SCRIPT, {"kernels": "torch"}, "stored-weights", "--kernels torch"),
    ],
)
def test_a_path_is_announced_only_where_it_can_apply(script, settings, rule, reason, project):
    write({"train.py": script})
    notes = notes_of(rule, level="O3", graphs=True, **settings)
    assert [note.applied for note in notes] == [reason is None]
    assert reason is None or reason in notes[0].message


@pytest.mark.parametrize(
    ("name", "declaration"),
    [
        ("pyproject.toml", '[project.scripts]\nfit = "tagger.engine:main"\nother = "tagger.tools:main"\n'),
        ("setup.cfg", "[options.entry_points]\nconsole_scripts =\n  fit = tagger.engine:main\n"),
        ("setup.py", "setup(entry_points={'console_scripts': ['fit=tagger.engine:main']})"),
    ],
)
def test_a_console_script_that_would_run_unconverted_is_named(name, declaration, project):
    write({name: declaration, "tagger/engine.py": SCRIPT, "tagger/tools.py": "def main(): pass"})
    write({"train.py": "from tagger.engine import main\nmain()"})
    (note,) = notes_of("entry-points")
    assert note.path == name and "`fit` runs unconverted" in note.message and "tagger/engine.py" in note.message
    assert not notes_of("entry-points", "tagger/engine.py")
