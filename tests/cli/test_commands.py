import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from autohalf.cli import main
from autohalf_rules import RULES
from helpers import user_environment, write

SCRIPT = """
import torch
class Router(torch.nn.Module):
    def __init__(self):
        self.gate = torch.nn.LayerNorm(1)
model = Router()
optimizer = torch.optim.Adam(model.parameters())
loss = model(x)
loss.backward()
"""


@pytest.fixture(autouse=True)
def script(project):
    write({"train.py": SCRIPT})


def convert_json(capsys, *flags):
    assert main(["convert", "train.py", "--json", *flags]) == 0
    return json.loads(capsys.readouterr().out)


def test_json_holds_the_diff_and_a_note_for_each_edit(capsys):
    result = convert_json(capsys)
    assert result["diff"].startswith("--- a/train.py\n+++ b/train.py\n@@")
    assert all(set(note) == {"rule", "path", "line", "applied", "message"} for note in result["notes"])
    edits = {(note["rule"], note["line"]) for note in result["notes"] if note["applied"]}
    assert edits >= {("fused-norm", 4), ("fused-optimizer", 6), ("cast-training", 7), ("loss-scaling", 8)}
    assert Path("train.py").read_text() == SCRIPT.lstrip() and not Path(".autohalf").exists()


def test_select_and_ignore(capsys):
    selected = convert_json(capsys, "--select", "fused-optimizer")
    assert "autohalf.fuse" in selected["diff"] and "autocast" not in selected["diff"]
    assert any(note["rule"] == "cast-training" and not note["applied"] for note in selected["notes"])
    ignored = convert_json(capsys, "--ignore", "fused-optimizer,fused-norm")["diff"]
    assert "autohalf.fuse" not in ignored and "autocast" in ignored and "fuse_norms=False" in ignored


def test_without_flags_an_earlier_recipe_is_kept(capsys):
    convert_json(capsys, "--level", "O2", "--black-list", "cumsum,Router,gate,F.softmax", "--graphs", "--write")
    assert convert_json(capsys)["diff"] == ""


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--black-list", "sofmax"], "Nearest: softmax"),
        (["--white-list", "Ruter"], "Nearest: Router"),
        (["--black-list", "relu_"], "in place"),
        (["--black-list", "exp", "--white-list", "exp"], "both"),
        (["--ignore", "loss-scale"], "Nearest: loss-scaling"),
        (["--level", "O4"], "level must be one of"),
        (["--workers", "-1"], "workers must be"),
    ],
)
def test_bad_settings(flags, message, capsys):
    assert main(["convert", "train.py", *flags]) == 2
    assert message in capsys.readouterr().err


def test_a_name_stays_text_in_the_code_and_on_the_terminal(capsys):
    name = 'module:"]); print("\x1b[2J'
    assert main(["convert", "train.py", "--black-list", name, "--write"]) == 0
    assert "\x1b" not in capsys.readouterr().err
    assert convert_json(capsys)["diff"] == "" and json.dumps(name) in Path("train.py").read_text()


def test_rules_are_listed_and_explained(capsys):
    assert main(["rules"]) == 0
    listing = capsys.readouterr().out
    assert all(f"{rule.name} " in listing and rule.summary in listing for rule in RULES.values())
    assert main(["rules", "loss-scaling"]) == 0
    assert "autohalf.backward(loss)" in capsys.readouterr().out


@pytest.mark.parametrize("closing", [">&-", "2>&-", ">&{pipe}", ">&{pipe} 2>&1"])
def test_closed_output_gives_no_traceback_and_the_files_are_written(closing):
    reading, writing = os.pipe()
    os.close(reading)
    code = "from autohalf.cli import main; assert main(['convert', 'train.py', '--write']) == 0; main(['rules'])"
    command = ["bash", "-c", f'"$0" -c "$1" {closing.format(pipe=writing)}', sys.executable, code]
    result = subprocess.run(command, pass_fds=[writing], capture_output=True, text=True, env=user_environment())
    os.close(writing)
    assert result.returncode == 0 and "Error" not in result.stderr and "Wrote" not in result.stdout
    assert "autohalf.backward" in Path("train.py").read_text()


def imported_by(code):
    report = "import sys; print(*{name.partition('.')[0] for name in sys.modules}, file=open('modules.txt', 'w'))"
    subprocess.run([sys.executable, "-c", f"{code}\n{report}"], check=True, env=user_environment(), capture_output=True)
    return set(Path("modules.txt").read_text().split())


def test_import_rules():
    assert not imported_by("from autohalf.cli import main; main(['convert', 'train.py'])") & {"torch", "optuna", "rich"}
    assert not imported_by("import autohalf_rules") & {"autohalf", "autohalf_kernels", "torch"}
    kernels = "import autohalf_kernels; assert not sys.modules.keys() & {'autohalf', 'autohalf_rules', 'libcst'}"
    runtime = "import autohalf; autohalf.configure(); [getattr(autohalf, name) for name in autohalf.__all__]"
    assert not imported_by(f"import sys; sys.modules['triton'] = None; {kernels}; {runtime}") & {
        "libcst",
        "optuna",
        "autohalf_rules",
    }
