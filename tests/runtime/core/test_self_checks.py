"""On a torch that was not tested, a path whose private API has changed is refused, and the script trains on."""

import subprocess
import sys

import pytest
import torch
from torch import nn

import autohalf
from autohalf.recipe import Recipe
from autohalf.runtime.core import torch_private
from autohalf.runtime.core.state import runtime
from autohalf.runtime.core.torch_private import lookups, self_checks
from helpers import events, user_environment

EVERYTHING = {"level": "O3", "graphs": True, "compile": "blocks"}


@pytest.fixture(autouse=True)
def unknown_torch(monkeypatch):
    monkeypatch.setattr(self_checks, "TESTED_VERSIONS", ("1.0",))
    monkeypatch.setattr(lookups, "takes_fused_steps", True)


def refused():
    return [refusal["path"] for refusal in autohalf.report()["refusals"]]


def test_this_torch_passes_and_is_left_as_it_was():
    random, apply = torch.get_rng_state(), vars(torch.autograd.Function)["apply"]
    autohalf.configure(**EVERYTHING)
    assert refused() == [] and runtime.recipe == Recipe(**EVERYTHING)
    assert torch.equal(torch.get_rng_state(), random) and vars(torch.autograd.Function)["apply"] is apply


@pytest.mark.parametrize(
    ("version", "is_tested"), [("1.0.1+cu128", True), ("1.0.0a0+5228986", False), ("1.01.0", False)]
)
def test_only_releases_count_as_tested(version, is_tested):
    assert self_checks.is_tested(version) == is_tested


@pytest.mark.parametrize(
    ("owner", "name", "changed", "path", "instead"),
    [
        (torch._C, "_storage_Use_Count", lambda _: 3, "bf16_weights", {"level": "O2"}),
        (torch, "_amp_foreach_non_finite_check_and_unscale_", lambda *_: None, "loss_scaling", {"dtype": "bf16"}),
        (torch.autograd, "backward", lambda: None, "cuda_graphs", {"graphs": False}),
        (torch_private, "exact_floats", None, "compile", {"compile": "off"}),
        (torch_private, "rms_norm_backward_op", None, "fused_backward", {"fuse_backward": False}),
    ],
)
def test_only_the_path_that_fails_is_left_out(owner, name, changed, path, instead, monkeypatch, capsys):
    monkeypatch.setattr(owner, name, changed)
    autohalf.configure(**EVERYTHING)
    assert refused() == [path] and runtime.recipe == Recipe(**EVERYTHING | instead)
    assert f"torch {torch.__version__} failed its self-check" in capsys.readouterr().err


def test_a_changed_adam_kernel_is_not_used(monkeypatch):
    monkeypatch.setattr(torch, "_fused_adamw_", lambda *args, **kwargs: None)
    autohalf.configure()
    optimizer = autohalf.fuse(torch.optim.AdamW([weight := nn.Parameter(torch.ones(1))], lr=0.5, weight_decay=0))
    weight.sum().backward()
    optimizer.step()
    assert refused() == ["fused_optimizer"] and weight.item() == pytest.approx(0.5) and not events()


def test_a_script_runs_although_names_that_autohalf_imports_are_gone():
    script = """
import autohalf, torch
torch.__version__ = "3.0.0"
del torch._C.DisableTorchFunctionSubclass, torch.overrides._pop_mode_temporarily
autohalf.configure(level="O2", dtype="bf16")
[getattr(autohalf, name) for name in autohalf.__all__]
with autohalf.autocast():
    loss = (net := torch.nn.Linear(1, 1))(torch.full((1,), 1.001)).sum()
autohalf.backward(loss)
assert net.weight.grad == torch.tensor(1.001)
"""
    done = subprocess.run([sys.executable, "-c", script], env=user_environment(), capture_output=True, text=True)
    assert done.returncode == 0 and "is gone" in done.stderr and "AUTOHALF=off" in done.stderr, done.stderr
