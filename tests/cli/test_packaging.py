"""The wheel works on its own, away from the checkout."""

import shutil
import subprocess
import sys
import zipfile

from helpers import ROOT, user_environment


def test_wheel(tmp_path, project):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site := tmp_path / "site")
    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {
        "autohalf",
        "autohalf_rules",
        "autohalf_kernels",
    }

    shutil.copy(ROOT / "tests" / "cases" / "clipped_sgd_logs_grad_norm.py", "train.py")
    check = f"""
import autohalf, autohalf.cli, autohalf_kernels, autohalf_rules, runpy
assert all(module.__file__.startswith({str(site)!r}) for module in (autohalf, autohalf_kernels, autohalf_rules))
assert autohalf.cli.main(["convert", "train.py", "--dtype", "bf16", "--write"]) == 0
runpy.run_path("train.py")
"""
    done = subprocess.run(
        [sys.executable, "-c", check], env=user_environment(PYTHONPATH=str(site)), capture_output=True, text=True
    )
    assert "RESULT" in done.stdout, done.stderr
