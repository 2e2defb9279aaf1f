"""pyproject.toml, --check, -o, completion, and the ways in which projects are laid out and started."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from autohalf import cli
from helpers import ROOT, run, write

LOOP = """
import torch
def train(steps=40, batch_size=4):
    net = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
    for step in range(steps):
        loss = net(torch.randn(batch_size, 4)).square().mean()
        loss.backward()
        optimizer.step(); optimizer.zero_grad()
"""


@pytest.fixture
def command(project, capfd):
    def call(line, status=0):
        capfd.readouterr()
        found = cli.main(shlex.split(line))
        captured = capfd.readouterr()
        assert found == status, captured.err
        return captured

    return call


def test_pyproject_gives_defaults_and_the_command_line_outranks_them(command, monkeypatch):
    table = '[tool.autohalf]\nlevel = "O2"\ndtype = "fp16"\nblack_list = ["exp", "log"]\ngraphs = true\ntrials = 3\n'
    write({"pyproject.toml": table, "code/train.py": LOOP})
    monkeypatch.chdir("code")
    assert (
        'level="O2", dtype="bf16", black_list=["exp", "log"], graphs=True'
        in command("convert train.py --dtype bf16").out
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('levle = "O2"', "Nearest: level"),
        ('dtype = "int8"', "not one of auto"),
        ('graphs = "yes"', "neither true nor false"),
        ("trials = 0", "from 1 up"),
        ("allow-unprotected = true", "only be given on the command line"),
        ("level = ", "not valid TOML"),
    ],
)
def test_a_fault_in_pyproject_is_named(line, message, command):
    write({"pyproject.toml": f"[tool.autohalf]\n{line}\n", "train.py": LOOP})
    assert re.search(f"pyproject.toml.*{message}", command("convert train.py", status=2).err)


KEYS = [
    "level",
    "dtype",
    "ignore",
    "include",
    "workers",
    "loss-scale",
    "max-memory",
    "gpus",
    "plain",
    "ddp",
    "a.b",
    '""',
]
VALUES = [
    "1",
    "-1",
    "1e999",
    "nan",
    "true",
    '"O2"',
    '"\\u0000"',
    '""',
    "[]",
    "[1, [2]]",
    '["x"]',
    "{a = 1}",
    "1979-05-27",
    "[" * 2000,
]


@settings(max_examples=150)
@given(
    st.dictionaries(st.sampled_from(KEYS), st.sampled_from(VALUES), max_size=2), st.just(b"") | st.binary(max_size=4)
)
def test_no_pyproject_gives_a_traceback(project, table, tail):
    write({"train.py": LOOP})
    Path("pyproject.toml").write_bytes("\n".join(["[tool.autohalf]", *map(" = ".join, table.items())]).encode() + tail)
    assert cli.main(["convert", "train.py"]) in (0, 1, 2)


def test_check_as_the_pre_commit_hook_runs_it(command):
    write({"train.py": LOOP, "main.py": "print('no training')\n"})
    entry = re.search("entry: autohalf (.*)", (ROOT / ".pre-commit-hooks.yaml").read_text())[1]
    assert "+import autohalf" in command(f"{entry} main.py train.py", status=1).out
    command("convert train.py --write")
    assert command(f"{entry} main.py train.py").out == ""


def test_the_pre_commit_hook_needs_only_the_packages_that_it_installs(project):
    hook = (ROOT / ".pre-commit-hooks.yaml").read_text()
    assert re.search(r"additional_dependencies: \[--no-deps, libcst", hook)
    write({"train.py": LOOP, "pyproject.toml": "[tool.autohalf]\nlevel = 'O2'\n"})
    program = """
import importlib.metadata, sys
installed = {"autohalf", "libcst", "tomli"}
for module, packages in importlib.metadata.packages_distributions().items():
    if installed.isdisjoint(packages) and module not in sys.stdlib_module_names:
        sys.modules[module] = None
from autohalf import cli
sys.exit(cli.main(["convert", "--check", "train.py"]))
"""
    checked = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert checked.returncode == 1 and '+autohalf.configure(level="O2"' in checked.stdout, checked.stderr


def test_a_copy_leaves_the_original_alone(command):
    write({"one.py": LOOP + "train()\n", "engine.py": LOOP, "train.py": "import engine\nengine.train()\n"})
    command("convert one.py --dtype bf16 -o fast.py")
    assert "needs a folder" in command("convert train.py -o other.py", status=1).err
    assert "would replace engine.py" in command("convert train.py -o engine.py", status=2).err
    command("convert train.py --dtype bf16 -o fast/")
    assert all("bfloat16" in str(run(script).products) for script in ("fast.py", "fast/train.py"))
    assert "autohalf" not in Path("one.py").read_text() + Path("engine.py").read_text() and not os.path.exists(
        "other.py"
    )


def test_completion(command):
    script = command("completion bash").out
    ask = "COMP_WORDS=(autohalf tune --max-m); COMP_CWORD=2; _shtab_autohalf; echo ${COMPREPLY[@]}"
    assert subprocess.run(["bash"], input=f"{script}\n{ask}", text=True, capture_output=True).stdout.split() == [
        "--max-memory"
    ]


@pytest.mark.parametrize("no_color", ["", "1"])
def test_no_color(no_color, command, monkeypatch):
    write({"train.py": LOOP})
    monkeypatch.setenv("NO_COLOR", no_color)
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    assert ("\x1b[" in command("convert train.py").out) != bool(no_color)


@pytest.mark.parametrize(
    ("loading", "flags"),
    [
        ("importlib.import_module('tasks.' + name + '_task')", ""),
        ("importlib.import_module(f'tasks.{name}_task')", ""),
        ("importlib.import_module(name)", "--include tasks"),
        ("importlib.import_module(name)", "--include 'tasks/*_task.py'"),
        ("__import__('hydra'); import hydra", ""),
    ],
)
def test_files_that_are_loaded_by_name(loading, flags, command):
    write({"train.py": f"import importlib\n{loading}\n", "tasks/first_task.py": LOOP})
    write({"conf/task/first.yaml": "_target_: tasks.first_task.train\n"})
    assert "+++ b/tasks/first_task.py" in command(f"convert train.py {flags}").out


def test_nothing_installed_or_outside_is_edited(command):
    write({"train.py": LOOP, "../other.py": LOOP, ".venv/lib/site-packages/lib.py": LOOP})
    for arguments in ("train.py --include ../other.py", "train.py --include .venv", ".venv/lib/site-packages/lib.py"):
        assert "installed package" in command(f"convert {arguments}", status=2).err


STARTS = {
    "a package in src": (
        {
            "src/lab/__init__.py": "",
            "src/lab/engine.py": LOOP,
            "src/lab/__main__.py": "from .engine import train\ntrain(batch_size=6)\n",
        },
        ["-m", "lab"],
        [],
    ),
    "fire": ({"train.py": f"{LOOP}import fire\nfire.Fire(train)\n"}, ["train.py"], ["--batch_size=6"]),
    "click": (
        {"train.py": f"{LOOP}import click\nclick.command()(click.option('--batch-size', default=4)(train))()\n"},
        ["train.py"],
        ["--batch-size", "6"],
    ),
    "hydra": (
        {
            "engine.py": LOOP,
            "conf/run.yaml": "_target_: engine.train\nbatch_size: 4\n",
            "train.py": "import hydra\n@hydra.main('conf', 'run', version_base='1.1')\ndef main(config):\n    hydra.utils.call(config)\nmain()\n",
        },
        ["train.py"],
        ["batch_size=6"],
    ),
}


@pytest.mark.parametrize("start", STARTS)
def test_ways_to_start_are_tuned(start, tune):
    files, script, arguments = STARTS[start]
    if start.isidentifier():
        pytest.importorskip(start)
    write(files)
    done = tune("--trials", "1", "--run-steps", "1", "--", *arguments, script=script)
    assert [round(trial["samples_per_second"] * trial["step_ms"]) for trial in done.trials] == [6000, 6000]
    assert {path.partition("/")[0] for path in files} == set(os.listdir()) - {".autohalf"}
    assert json.loads(next(Path(".autohalf/studies").glob("*/1/trial.json")).read_text())["diff_lines"]
