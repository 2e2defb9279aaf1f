import shutil
import types

import pytest
import torch

from autohalf.cli import doctor
from helpers import autohalf_command


def faults():
    return {check.topic: check.text for check in doctor.checks() if not check.is_fine}


@pytest.fixture
def machine(project, monkeypatch):
    """No programs on PATH but those that a test writes there."""
    monkeypatch.setenv("PATH", str(project))
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr(doctor, "choose_protection", lambda *args, **kwargs: "unenforced")
    return project


def test_it_describes_this_machine_and_leaves_nothing_behind(project):
    done = autohalf_command("doctor", text=True)
    assert done.returncode == 0 and torch.__version__ in done.stdout and "protection" in done.stdout
    assert not list(project.iterdir())


def test_a_bare_container(machine, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=64 << 20))
    found = faults()
    assert "CPU-only" in found["torch"] and "no gcc" in found["C compiler"]
    assert "--shm-size" in found["shared memory"] and "--allow-unprotected" in found["protection"]


def test_an_old_and_busy_card(machine, monkeypatch):
    (tool := machine / "nvidia-smi").write_text(
        "#!/bin/sh\necho '0, 97, 300, 16000'; echo '1, 0, 4, 16000'; echo '2, 0, 9000, 16000'; echo '3, [N/A], 1, 2'\n"
    )
    tool.chmod(0o755)
    monkeypatch.setattr(torch.version, "cuda", "12.6")
    answers = {"is_available": True, "get_device_name": "V100", "get_device_capability": (7, 0), "current_device": 0}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda answer=answer: answer)
    monkeypatch.setattr("autohalf_kernels.triton_runs_on", lambda _: False)
    found = faults()
    assert [topic for topic in found if "GPU" in topic] == ["load of GPU 0", "load of GPU 2"]
    assert "not native" in found["bf16"] and "no O3" in found["Triton"]
