"""Code that does not run rules no fast path out, and what may run at any step still does."""

from pathlib import Path

import pytest
import torch

from helpers import convert, declined, figures, run, with_graphs, with_quick_compiler, write

SCRIPT = """
import json, sys
import torch
from torch import nn
class Update:
    def __call__(self, loss, optimizer, create_graph=False):
        loss.backward(create_graph=create_graph)
        optimizer.step()
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
optimizer = {optimizer}
update, x = Update(), torch.randn(32, 8)
{setup}
for step in range(8):
    optimizer.zero_grad()
    loss = (model(x) - x[:, :1]).square().mean()
    update(loss, optimizer{flag})
    {after}
print(json.dumps(dict(loss=loss.item(), also={also})))
"""
USUAL = {"optimizer": "torch.optim.AdamW(model.parameters(), 0.01)", "setup": "", "flag": "", "after": "", "also": 0}
BY_OPTIMIZER = ", create_graph=hasattr(optimizer, 'is_second_order') and optimizer.is_second_order"


def prepare(**parts):
    write({"train.py": SCRIPT.format(**USUAL | parts)})


@pytest.mark.parametrize(
    ("flag", "is_compiled"),
    [
        ("", True),
        (", False", True),
        (BY_OPTIMIZER, True),
        (", True", False),
        (", create_graph=step % 4 == 3", False),
        (", **dict(create_graph=True)", False),
        (", *[step > 5]", False),
    ],
)
def test_a_flag_for_second_derivatives_is_followed(flag, is_compiled, project):
    prepare(flag=flag)
    assert (convert(compile="whole").recipe.compile == "whole") == is_compiled


@pytest.mark.parametrize("is_second_order", [False, True])
def test_the_running_script_decides_what_is_compiled(is_second_order, project):
    setup = f"vars(optimizer).update(is_second_order={is_second_order})\nif sys.argv[1:]: model = torch.compile(model)"
    prepare(flag=BY_OPTIMIZER, setup=setup)
    expected = figures(run())
    convert(level="O2", dtype="bf16", compile="whole")
    outcome = run(prepare=[with_quick_compiler])
    assert figures(outcome) == pytest.approx(expected, rel=0.02)
    assert ("graphs compiled" in outcome.report["events"]) != is_second_order


@pytest.mark.parametrize(
    ("setup", "level"),
    [
        ("torch.multiprocessing.set_sharing_strategy('file_system')", "O3"),
        ("torch.multiprocessing.spawn(print, args=(x,))", "O3"),
        ("torch.multiprocessing.Process(target=print, args=(model,))", "O2"),
        ("torch.multiprocessing.Queue().put(model.state_dict())", "O2"),
        ("torch.multiprocessing.Pool(); model.share_memory()", "O2"),
    ],
)
def test_only_weights_that_reach_another_process_rule_o3_out(setup, level, project):
    prepare(setup=setup)
    assert convert(level="O3").recipe.level == level


AVERAGES = """import copy
ema, by_data = torch.optim.swa_utils.AveragedModel(model, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.5)), copy.deepcopy(model)"""
AVERAGING = """ema.update_parameters(model)
    for mean, weight in zip(by_data.parameters(), model.parameters()): mean.data.lerp_(weight.data, 0.5)"""
FACTORY = (
    "import torch\ndef create_optimizer_v2(model, lr): return torch.optim.AdamW(model.parameters(), lr, foreach=True)"
)


@pytest.mark.parametrize(
    "optimizer",
    [
        "torch.optim.AdamW(model.parameters(), 0.01, fused=True)",
        "create_optimizer_v2(model, lr=0.01)",
        "eval('torch.optim.Adam')([{'params': model[0].parameters()}, {'params': model[2].parameters()}], **{'lr': 0.01})",
    ],
)
def test_o3_in_ordinary_company(optimizer, project):
    write({"../site/timm/optim.py": FACTORY})
    imports = "import sys; sys.path.append('../site')\nfrom timm.optim import create_optimizer_v2\n"
    parts = {"setup": AVERAGES, "after": AVERAGING, "also": "(ema(x).square() + by_data(x).square()).mean().item()"}
    write({"train.py": imports + SCRIPT.format(**USUAL | parts | {"optimizer": optimizer})})
    expected = figures(run())
    convert(level="O3", dtype="bf16")
    outcome = run()
    assert figures(outcome) == pytest.approx(expected, rel=0.02) and torch.bfloat16 in outcome.products
    assert outcome.report["events"]["weights stored in 16 bits"] == 4
    assert outcome.report["events"]["Adam steps in autohalf's kernel"] == 8


def test_an_export_helper_that_is_never_called_and_a_loss_that_is_left_on_the_model(project):
    write(
        {
            "export.py": "import torch\ndef save(model): pass\ndef scripted(model): return torch.jit.script(model)",
            "train.py": """
            import json, torch
            from export import save
            class Norm(torch.nn.Module):
                def forward(self, x):
                    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5)
            class Net(torch.nn.Sequential):
                def forward(self, x):
                    out = super().forward(x)
                    self.last_loss = (out - 1).square().mean()
                    return out
            settings = list(globals())
            torch.manual_seed(0)
            model, scaler = Net(torch.nn.Linear(8, 8), Norm()), torch.amp.GradScaler("cpu", enabled=False)
            for step in range(2):
                out = model(torch.randn(4, 8))
                loss = model.last_loss
                scaler.scale(loss).backward()
            print(json.dumps(dict(loss=loss.item())))
            """,
        }
    )
    expected = figures(run())
    assert "fused-norm" in [
        note.rule for note in convert(dtype="bf16").notes if note.applied and "Norm is" in note.message
    ]
    assert Path("train.py").read_text().count("autohalf.autocast") == 1
    assert figures(outcome := run()) == pytest.approx(expected, rel=0.02) and set(outcome.products) == {torch.bfloat16}


ATTENTION = """
import json, sys, torch
from torch import nn
WIDTH = 8
class Norm(nn.Module):
    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5)
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv = Norm(), nn.Linear(WIDTH, 3 * WIDTH)
    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).chunk(3, -1)
        return (q @ k.transpose(-2, -1) * 0.3).softmax(-1) @ v
torch.manual_seed(0)
model, x = Net(), torch.randn(4, 6, WIDTH)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
vars(optimizer).update(is_second_order="second" in sys.argv)
for step in range(6):
    optimizer.zero_grad()
    loss = (model(x) - x).square().mean()
    loss.backward(create_graph=getattr(optimizer, "is_second_order", False))
    if "second" in sys.argv:
        loss = torch.autograd.grad(model.qkv.weight.grad.square().sum(), model.qkv.weight)[0].norm()
    optimizer.step()
exported = model
if "script" in sys.argv:
    exported = torch.jit.script(model)
if "fx" in sys.argv:
    exported = torch.fx.symbolic_trace(model.norm)
print(json.dumps(dict(loss=loss.item(), exported=exported(x).norm().item())))
"""


@pytest.mark.parametrize("option", ["second", "script", "fx"])
def test_options_for_export_and_second_derivatives_leave_attention_and_norms_fused(option, project):
    write({"train.py": ATTENTION})
    expected = figures(run("train.py", option))
    convert(level="O1", dtype="bf16", graphs=True)
    assert "@autohalf.rms_norm" in Path("train.py").read_text()
    outcome = run("train.py", option, prepare=[with_graphs])
    assert figures(outcome) == pytest.approx(expected, rel=0.02) and not outcome.report["audit"]
    assert ("fused attention" in outcome.report["events"]) != (option == "second")


def test_a_gradient_penalty_behind_an_option_leaves_attention_as_written(project):
    penalty = "    torch.autograd.grad(model(x).sum(), model.qkv.bias, create_graph=hasattr(optimizer, 'penalty'))\n"
    write({"train.py": ATTENTION.replace("    optimizer.step()\n", penalty)})
    assert "not fused: the script takes second derivatives" in declined(convert())
