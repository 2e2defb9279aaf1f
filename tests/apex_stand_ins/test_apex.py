"""Scripts for apex run without it, with its arithmetic."""

import copy
import importlib
from pathlib import Path

import pytest
import torch

import autohalf
from autohalf import cli
from autohalf.apex.optimizers import FusedAdam, FusedSGD
from autohalf_rules.analysis.apex_uses import REPLACED
from helpers import convert, declined, figures, run, run_ranks, write

SCRIPT = """
import json, sys, torch
from torch import nn
{imports}
torch.manual_seed(0)
net = nn.Sequential(nn.Linear(16, 32), {norm}(32), nn.GELU(), nn.Linear(32, 4))
optimizer = {optimizer}
{setup}
for step in range(30):
    x = torch.randn(32, 16)
    loss = (net({input}).float() - x[:, :4]).square().mean()
    optimizer.zero_grad()
    {backward}
    optimizer.step()
print("RESULT", json.dumps({{"loss": loss.item()}}))
"""
FP32 = {
    "imports": "",
    "norm": "nn.LayerNorm",
    "optimizer": "torch.optim.AdamW(net.parameters(), 0.01, weight_decay=0.0)",
    "setup": "",
    "input": "x",
    "backward": "loss.backward(); nn.utils.clip_grad_norm_(net.parameters(), 0.5)",
}
AMP = {
    "imports": "from apex import amp\nfrom apex.optimizers import FusedAdam\nfrom apex.normalization.fused_layer_norm import FusedLayerNorm",
    "norm": "FusedLayerNorm",
    "optimizer": "FusedAdam(net.parameters(), 0.01)",
    "backward": "with amp.scale_loss(loss, optimizer) as scaled:\n        scaled.backward()\n    nn.utils.clip_grad_norm_(amp.master_params(optimizer), 0.5)",
}
SETUP = "net, optimizer = amp.initialize(net, optimizer, opt_level={!r})\namp.load_state_dict(amp.state_dict())"
SHAPES = {
    **{level: AMP | {"setup": SETUP.format(level)} for level in ("O0", "O1", "O2", "O3")},
    "half inputs": AMP | {"setup": SETUP.format("O2"), "input": "x.half()"},
    "a flag and a fallback": AMP
    | {
        "imports": "import apex.optimizers, apex.normalization as norms\ntry:\n    from apex import amp\nexcept ImportError:\n    amp = None",
        "norm": "norms.FusedLayerNorm",
        "optimizer": "apex.optimizers.FusedAdam(net.parameters(), 0.01)",
        "setup": "if '--fp16' in sys.argv:\n    assert amp\n    net = amp.initialize(net, opt_level=sys.argv[-1])",
    },
    "FP16_Optimizer": {
        "imports": "from apex.fp16_utils import *",
        "setup": "net = network_to_half(net)\noptimizer = FP16_Optimizer(optimizer, static_loss_scale=128)",
        "backward": "optimizer.backward(loss); optimizer.clip_master_grads(0.5)\n    optimizer.load_state_dict(optimizer.state_dict())",
    },
}


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_migrated_script_trains_like_its_fp32_twin(shape, dtype, project):
    write({"twin.py": SCRIPT.format(**FP32), "train.py": (written := SCRIPT.format(**FP32 | SHAPES[shape]))})
    assert cli.main(["convert", "train.py", "--dtype", dtype, "--write"]) == 0
    outcome = run("train.py", "--fp16", "O2")
    assert figures(outcome) == pytest.approx(figures(run("twin.py")), rel=1e-5 if shape == "O0" else 0.03)
    assert (torch.float32 in outcome.products) == (shape == "O0")
    assert shape[0] != "O" or f'level="{shape}"' in Path("train.py").read_text()
    if "import apex" not in written:
        convert(rules=())
        assert Path("train.py").read_text() == written.lstrip("\n")


def test_apexs_ddp(project):
    setup = "torch.distributed.init_process_group('gloo'); net = DDP(net, delay_allreduce=True)"
    shape = {"imports": "from apex.parallel import DistributedDataParallel as DDP", "setup": setup}
    write({"twin.py": SCRIPT.format(**FP32), "train.py": SCRIPT.format(**FP32 | shape)})
    convert(dtype="bf16")
    assert figures(run_ranks()[1]) == pytest.approx(figures(run("twin.py")), rel=0.03)


@pytest.mark.parametrize(
    ("imports", "reason"),
    [
        (
            "try:\n    from apex.optimizers import FusedAdam as Adam\nexcept ImportError:\n    from torch.optim import Adam",
            "own replacement",
        ),
        ("from apex.optimizers import FusedLAMB", "FusedLAMB has no replacement"),
    ],
)
def test_imports_that_stay(imports, reason, project):
    write({"train.py": SCRIPT.format(**FP32 | {"imports": imports})})
    assert reason in declined(convert()) and imports in Path("train.py").read_text()


def adam_by_hand(weight, gradients, *, decoupled=True, corrected=True, decay=0.0, limit=None):
    mean = square = torch.zeros_like(weight)
    for step, gradient in enumerate(gradients, 1):
        gradient = gradient * min(1.0, limit / gradient.norm()) if limit else gradient
        gradient = gradient + (0 if decoupled else decay) * weight
        mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
        first, second = (1 - 0.9**step, 1 - 0.999**step) if corrected else (1, 1)
        weight = weight - 0.1 * (mean / first / ((square / second).sqrt() + 1e-8) + decoupled * decay * weight)
    return weight


def stepped(optimizer, weight, gradients):
    for gradient in gradients:
        weight.grad = gradient.clone()
        optimizer.step()
    return weight.detach()


@pytest.mark.parametrize(
    ("options", "arithmetic"),
    [
        ({}, {}),
        ({"weight_decay": 0.1}, {"decay": 0.1}),
        ({"weight_decay": 0.1, "adam_w_mode": False}, {"decay": 0.1, "decoupled": False}),
        ({"bias_correction": False, "max_grad_norm": 1.0}, {"corrected": False, "limit": 1.0}),
    ],
)
def test_fused_adam_keeps_its_arithmetic_across_an_apex_checkpoint(options, arithmetic, device):
    autohalf.configure(level="O0")
    start, *gradients = torch.randn(7, 40, device=device)
    optimizer = FusedAdam([weight := torch.nn.Parameter(start.clone())], 0.1, **options)
    stepped(optimizer, weight, gradients[:3])
    saved = copy.deepcopy(optimizer.state_dict())
    del saved["state"][0]["step"]
    apex_keys = ("lr", "bias_correction", "betas", "eps", "weight_decay", "step", "params")
    saved["param_groups"] = [{key: saved["param_groups"][0][key] for key in apex_keys}]
    (resumed := FusedAdam([weight], 0.1, **options)).load_state_dict(saved)
    assert isinstance(resumed, FusedAdam) and not isinstance(resumed, FusedSGD)
    torch.testing.assert_close(stepped(resumed, weight, gradients[3:]), adam_by_hand(start, gradients, **arithmetic))


@pytest.mark.parametrize("after", [False, True])
def test_fused_sgd(after):
    expected, *gradients = torch.randn(4, 5)
    optimizer = FusedSGD([weight := torch.nn.Parameter(expected.clone())], 0.1, 0.9, 0, 0.2, wd_after_momentum=after)
    momentum = 0
    for gradient in gradients:
        momentum = 0.9 * momentum + gradient + (not after) * 0.2 * expected
        expected = expected - 0.1 * (momentum + after * 0.2 * expected)
    torch.testing.assert_close(stepped(optimizer, weight, gradients), expected)
    optimizer.zero_grad()
    assert not weight.grad.any()


@pytest.mark.parametrize("module", REPLACED)
def test_the_rule_knows_what_the_runtime_holds(module):
    assert sorted(importlib.import_module(f"autohalf.apex.{module}").__all__) == sorted(REPLACED[module].split())
