import contextlib
import json
import subprocess
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from autohalf import cli
from autohalf.common.errors import UnusableInput
from autohalf.convert.sources.notebooks import Notebook
from autohalf.convert.sources.source_files import read_source

CELLS = [
    "%matplotlib inline\n!pip install \\\n  nothing\nimport torch\nfiles = !ls",
    "%%bash\necho 'not python",
    "net = torch.nn.Linear(4, 1)  # é\noptimizer = torch.optim.Adam(net.parameters())\nshare = (7\n% 2)\nnet?",
    "%%time\nfor step in range(60):\n    %env STEP=1\n    x = torch.randn(8, 4)\n    %time loss = net(x).square().mean()\n    loss.backward()\n    optimizer.step()\n",
    "this is (not valid",
    "net.eval()\nnet(x)",
    "",
]


def notebook(sources, as_lists=True, **style):
    output = {"output_type": "stream", "name": "stdout", "text": ['"source": ["x"]\n']}
    cells = [{"cell_type": "markdown", "metadata": {}, "source": ["# net(x).backward()"]}]
    for source in sources:
        text = source.splitlines(keepends=True) if as_lists else source
        cells.append(
            {
                "cell_type": "code",
                "execution_count": 3,
                "metadata": {"source": 1.50},
                "outputs": [output],
                "source": text,
            }
        )
    return json.dumps({"cells": cells, "metadata": {}, "nbformat": 4, "nbformat_minor": 5}, **style)


def without_sources(text):
    return [{**cell, "source": None} for cell in json.loads(text)["cells"]]


@pytest.mark.parametrize(
    "text",
    [
        notebook(CELLS, indent=1, ensure_ascii=False),
        notebook(CELLS, False),
        notebook(CELLS, indent=2).replace("\n", "\r\n"),
    ],
    ids=["jupyter", "one line", "windows"],
)
def test_only_the_edited_cells_change(text, project, capfd):
    (path := Path("my work.ipynb")).write_bytes(text.encode())
    assert cli.main(["convert", path.name]) == 0
    diff, notes = capfd.readouterr()
    subprocess.run(["git", "apply", "--whitespace=nowarn"], input=diff.encode(), check=True)
    assert "my work.ipynb:cell 5:5: + cast-training" in notes and "+++ b/my work.ipynb, cell 5" in notes
    assert "cell 6:1: - notebook" in notes and "cell 7:2: - cast-inference: stays as it is: the cell shows" in notes
    sources = ["".join(cell["source"]) for cell in json.loads(path.read_bytes())["cells"][1:]]
    assert "    with autohalf.autocast():\n        %time loss = net(x)" in sources[3]
    assert sources[0].startswith("%matplotlib inline\n!pip install \\\n  nothing\nimport torch\nimport autohalf")
    assert (sources[1], sources[4:]) == (CELLS[1], CELLS[4:]) and without_sources(path.read_bytes()) == without_sources(
        text
    )
    assert cli.main(["convert", path.name, "--check"]) == 0
    cli.main(["convert", path.name, "--write", "--select", "tf32"])
    assert path.read_bytes() == text.encode()


def test_indented_cells_and_timed_assignments_are_converted(project, capfd):
    loop = "  for x in torch.randn(3, 8, 4):\n    loss = %time net(x).sum()\n    loss.backward()\n    optimizer.step()"
    Path("work.ipynb").write_text(text := notebook(["import torch", CELLS[2], loop, "await done()"]))
    assert cli.main(["convert", "work.ipynb", "--write"]) == 0
    assert "cell 5:1: - notebook" in capfd.readouterr().err
    converted = "".join(json.loads(Path("work.ipynb").read_text())["cells"][3]["source"])
    assert "\n    with autohalf.autocast():\n" in converted and " loss = %time net(x).sum()\n" in converted
    assert converted.startswith("  for x") and cli.main(["convert", "work.ipynb", "--check"]) == 0
    cli.main(["convert", "work.ipynb", "--write", "--select", "tf32"])
    assert Path("work.ipynb").read_text() == text


def test_a_notebook_is_tuned(tune):
    Path("work.ipynb").write_text(text := notebook(CELLS, indent=1))
    done = tune("--trials", "2", "--dtype", "bf16", script=["work.ipynb"])
    assert all(trial["step_ms"] for trial in done.trials) and Path("work.ipynb").read_text() == text


PIECES = [
    "x = 1",
    "\n",
    "\r\n",
    "%",
    "!",
    "?",
    "%%time",
    "%%sh",
    "%time ",
    "y = ",
    "await x",
    "cd",
    "(",
    ")",
    "'''",
    "\\",
    "    ",
    "if x:",
    "#",
    "\0",
    "é",
    "\x0c",
    "\ud800",
]


@settings(max_examples=400)
@given(st.lists(st.lists(st.sampled_from(PIECES), max_size=8).map("".join), max_size=3), st.booleans())
def test_any_cells_become_python_and_come_back(sources, as_lists):
    read = Notebook(text := notebook(sources, as_lists), "n.ipynb")
    compile(read.python, "n.ipynb", "exec")
    assert read.sources(read.python) == sources and read.with_python(read.python) == text


JSON = st.recursive(
    st.none() | st.integers(3, 4) | st.sampled_from(["code", "x", ""]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(
            st.sampled_from(["cells", "nbformat", "source", "cell_type", "metadata", "kernelspec"]), inner
        )
    ),
)


@settings(max_examples=300)
@given(st.data())
def test_a_damaged_notebook_is_read_or_refused(tmp_path, data):
    sound = notebook(CELLS[:3]).encode()
    cut = data.draw(st.integers(0, len(sound)))
    damaged = sound[:cut] + data.draw(st.binary(max_size=3)) + sound[cut + data.draw(st.integers(0, 9)) :]
    shaped = {"nbformat": 4, "cells": [{"cell_type": "code", "source": data.draw(JSON)}, data.draw(JSON)]}
    for content in (damaged, json.dumps(data.draw(JSON)).encode(), json.dumps(shaped).encode()):
        (path := tmp_path / "n.ipynb").write_bytes(content)
        with contextlib.suppress(UnusableInput):
            file = read_source(path, "n.ipynb")
            assert file.encoded(file.text) == content
