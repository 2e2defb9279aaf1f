import subprocess
import sys

import pytest

import autohalf
from helpers import run, user_environment, write

SHOW = "import autohalf, torch; from autohalf.runtime.core.state import runtime as s; print(s.recipe and s.recipe.level, torch.get_float32_matmul_precision())"


@pytest.mark.parametrize(("switch", "expected"), [("", "O2 high\n"), ("off", "None highest\n")])
def test_settings_reach_child_processes_unless_switched_off(switch, expected):
    parent = f"import autohalf, subprocess, sys; autohalf.configure(level='O2', tf32=True); subprocess.run([sys.executable, '-c', {SHOW!r}])"
    done = subprocess.run(
        [sys.executable, "-c", parent], env=user_environment(AUTOHALF=switch), capture_output=True, text=True
    )
    assert done.stdout == expected


def test_a_wrong_setting_is_named():
    with pytest.raises(ValueError, match="unknown setting 'blacklist'"):
        autohalf.configure(blacklist=["exp"])


def test_the_report_counts_ops(project):
    write({"train.py": """
        import autohalf, torch
        autohalf.configure(dtype="bf16")
        with autohalf.autocast():
            torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Sigmoid())(torch.ones(2))
        print(autohalf.report()["ops_in_16_bits"], autohalf.report()["ops_in_fp32"])
    """})  # fmt: skip
    assert run(AUTOHALF_REPORT="1").stdout == "{'linear': 1} {'sigmoid': 1}\n"
