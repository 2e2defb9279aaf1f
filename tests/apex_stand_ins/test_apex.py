"""Scripts for apex run without it, with its arithmetic."""

import copy
import importlib
from pathlib import Path

import pytest
import torch

import autohalf
from autohalf import cli
from autohalf.apex import amp, fp16_utils, normalization, parallel
from autohalf.apex.optimizers import FusedAdam, FusedSGD
from autohalf_rules.analysis.patterns.apex_uses import REPLACED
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
    "flat masters": {
        "imports": "from apex.fp16_utils import *",
        "setup": "net = network_to_half(net)\nweights, masters = prep_param_lists(net, flat_master=True)\noptimizer = torch.optim.AdamW(masters, 0.01, weight_decay=0.0)\noptimizer.register_step_post_hook(lambda *_: master_params_to_model_params(weights, masters, flat_master=True))",
        "backward": "net.zero_grad(); loss.backward(); model_grads_to_master_grads(weights, masters, flat_master=True)\n    nn.utils.clip_grad_norm_(masters, 0.5)",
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
    assert cli.main(["convert", "train.py", "--dtype", dtype, "--check"]) == 0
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
    assert weight.grad is None


def test_fused_sgd_with_rates_only_in_its_groups():
    first, second, third = (torch.nn.Parameter(torch.zeros(1)) for _ in range(3))
    optimizer = FusedSGD(iter([{"params": [first], "lr": 0.5}, {"params": [second], "lr": 2.0}]), momentum=0.9)
    first.grad, second.grad = torch.ones(1), torch.ones(1)
    optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    assert (first.item(), second.item()) == (-0.5, -2.0)
    for lacking in (lambda: FusedSGD([third]), lambda: optimizer.add_param_group({"params": [third]})):
        with pytest.raises(ValueError, match="required optimization parameter lr"):
            lacking()


@pytest.mark.parametrize("masters", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_fused_adam_keeps_fp32_state_for_16_bit_weights(dtype, masters, device):
    """The squares of these gradients are zero in fp16, and each update is too small for a 16-bit weight to show."""
    autohalf.configure(level="O0")
    gradients = (1e-4 * (1 + torch.rand(40, 8, device=device))).to(dtype)
    narrow = torch.nn.Parameter(torch.ones(8, dtype=dtype, device=device))
    wide, twin = (torch.nn.Parameter(torch.ones(8, device=device)) for _ in range(2))
    reference = torch.optim.AdamW([twin], 2e-4, weight_decay=0.1)
    saved = None
    for half in gradients.split(20):
        optimizer = FusedAdam([narrow, wide], 2e-4, True, (0.9, 0.999), 1e-8, True, 0.1, False, True, masters, masters)
        if saved:
            optimizer.load_state_dict(saved)
        for gradient in half:
            narrow.grad, wide.grad, twin.grad = gradient.clone(), gradient.float(), gradient.float()
            optimizer.step()
            reference.step()
        saved = copy.deepcopy(optimizer.state_dict())
    assert torch.equal(narrow.grad, gradients[-1])
    for name in ("exp_avg", "exp_avg_sq"):
        torch.testing.assert_close(optimizer.state[narrow][name], reference.state[twin][name], atol=0, rtol=1e-5)
    torch.testing.assert_close(wide, twin)
    assert torch.equal(narrow, twin.to(dtype) if masters else torch.ones_like(narrow)) and twin.to(dtype).max() < 1


def test_capturable_fused_adam_unscales_fp16_gradients(device):
    weight = torch.nn.Parameter(torch.ones(4, dtype=torch.float16, device=device))
    optimizer = FusedAdam([weight], 0.125, capturable=True, master_weights=True)
    scaler = torch.amp.GradScaler(device, init_scale=2.0**16)
    for expected in (1.0, 0.875):  # the first gradient overflows
        optimizer.zero_grad()
        scaler.scale(weight.float().sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        assert weight.tolist() == [expected] * 4
    assert optimizer.state[weight]["exp_avg"].tolist() == pytest.approx([0.1] * 4)


def test_a_closure_gets_the_same_arithmetic():
    autohalf.configure(level="O0")
    start, *gradients = torch.randn(4, 40)
    optimizer = FusedAdam([weight := torch.nn.Parameter(start.clone())], 0.1, False, max_grad_norm=1.0)
    for gradient in gradients:
        optimizer.zero_grad()
        optimizer.step(closure=lambda gradient=gradient: weight.backward(gradient))
    torch.testing.assert_close(weight.detach(), adam_by_hand(start, gradients, corrected=False, limit=1.0))


def test_fp16_optimizer_hands_a_closure_on():
    weight, frozen = (torch.nn.Parameter(torch.zeros(2, dtype=torch.float16), trains) for trains in (True, False))
    optimizer = fp16_utils.FP16_Optimizer(torch.optim.LBFGS([weight, frozen]), dynamic_loss_scale=True)

    def closure():
        optimizer.zero_grad()
        optimizer.backward(loss := (weight.float() - 3).square().sum())
        return loss

    optimizer.step(closure)
    assert weight.tolist() == [3, 3] and len(optimizer.state_dict()["fp32_from_fp16"][0]) == 1


UNUSED = """
import json, torch
from torch import nn
from torch.utils.checkpoint import checkpoint
{imports}
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.never, self.recomputed, self.last = (nn.Linear(8, 8) for _ in range(4))
        self.only_in_the_loss = nn.Parameter(torch.ones(()))
    def forward(self, x):
        return {{"y": self.last(checkpoint(self.recomputed, self.first(x), use_reentrant=True))}}
torch.manual_seed(0)
net = inner = Net()
rows, factor = slice(None), 1
{setup}
optimizer = torch.optim.SGD(net.parameters(), 0.1, weight_decay=0.1)
for x in torch.randn(5, 4, 8):
    loss = (net(x[rows])["y"] * inner.only_in_the_loss - x[rows]).square().mean() * factor
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print("RESULT", json.dumps({{name: weight.norm().item() for name, weight in inner.named_parameters()}}))
"""


@pytest.mark.parametrize(("averages", "level"), [(True, "O1"), (False, "O0")])
def test_apexs_ddp_with_parameters_that_are_never_used(averages, level, project):
    setup = f"""torch.distributed.init_process_group('gloo'); net = DDP(net, gradient_average={averages})
rows, factor = slice(torch.distributed.get_rank(), None, 2), {1 if averages else 0.5}"""
    imports = "from apex.parallel import DistributedDataParallel as DDP"
    write({"twin.py": UNUSED.format(imports="", setup=""), "train.py": UNUSED.format(imports=imports, setup=setup)})
    convert(level=level, dtype="bf16")
    first, second = map(figures, run_ranks())
    assert first == second == pytest.approx(figures(run("twin.py")), rel=0.005)


def test_sync_batch_norm_with_channels_last():
    x, z = torch.randn(2, 4, 5, 5, 3)
    expected = torch.nn.BatchNorm2d(3)(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
    torch.testing.assert_close(
        parallel.SyncBatchNorm(3, channel_last=True, fuse_relu=True)(x, z), (expected + z).relu()
    )
    converted = parallel.convert_syncbn_model(torch.nn.Sequential(torch.nn.BatchNorm2d(3)), channel_last=True)
    torch.testing.assert_close(converted(x), expected)
    assert isinstance(converted[0], parallel.SyncBatchNorm)


@pytest.mark.parametrize("kind", [normalization.MixedFusedLayerNorm, normalization.MixedFusedRMSNorm])
def test_a_mixed_norm_answers_in_the_dtype_of_its_weights(kind):
    x = 1e5 * torch.randn(2, 8)
    torch.testing.assert_close(kind(8, sequence_parallel_enabled=False).half()(x), kind(8)(x).half())


def test_amp_state_describes_what_the_script_sees():
    from autohalf.apex.amp._amp_state import _amp_state

    amp.initialize(torch.nn.Linear(1, 1), None, True, "O1", None, None, None, None, None, None, 2)
    with amp.scale_loss(loss := torch.ones(()), None, loss_id=1) as scaled:
        assert scaled == loss * _amp_state.loss_scalers[1].loss_scale()
    assert _amp_state is amp._amp_state and _amp_state.opt_properties.opt_level == "O1"
    assert amp.state_dict()["loss_scaler1"]["unskipped"] > 0


@pytest.mark.parametrize("module", REPLACED)
def test_the_rule_knows_what_the_runtime_holds(module):
    assert sorted(importlib.import_module(f"autohalf.apex.{module}").__all__) == sorted(REPLACED[module].split())
