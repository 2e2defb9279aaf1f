"""Scripts with mixed precision of their own, in its usual forms, run against their originals."""

import shutil
from pathlib import Path

import pytest
import torch

from autohalf.runtime.optim.grad_scaler import LARGEST_IN_BF16
from helpers import convert, declined, figures, run, with_graphs, with_quick_compiler, write

TRAIN = """
import argparse, contextlib, functools, json
import torch
import torch.nn.functional as F
from torch import nn
{imports}
parser = argparse.ArgumentParser()
parser.add_argument("--fp32", action="store_true")
parser.add_argument("--compile", action="store_true")
parser.add_argument("--resume")
parser.add_argument("--save")
parser.add_argument("--steps", type=int, default=12)
parser.add_argument("--growth-interval", type=int, default=2000)
args = parser.parse_args()
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
data = torch.randn(12, 32, 16, device=device)
labels = data[..., :4].argmax(-1)
blocks = [nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16), nn.GELU()) for _ in range(2)]
net = nn.Sequential(*blocks, nn.Linear(16, 4)).to(device)
model = torch.compile(net) if args.compile else net
optimizer = torch.optim.AdamW(net.parameters(), lr=0.01, eps=1e-3{options})
scaler = torch.amp.GradScaler(device, 1024.0, growth_interval=args.growth_interval, enabled=not args.fp32)
ctx = torch.autocast(device, torch.float16, enabled=not args.fp32)
{setup}
if args.resume:
    for part, state in zip((net, optimizer, scaler), torch.load(args.resume)):
        part.load_state_dict(state)
norm = 0.0
for step in range(args.steps):
    x, y = data[step % 12], labels[step % 12]
    optimizer.zero_grad()
{forward}
    if step == 8 and not args.fp32:
        loss = loss * float("nan")  # a bad batch, which the scaler skips
{update}
if args.save:
    torch.save([part.state_dict() for part in (net, optimizer, scaler)], args.save)
with torch.no_grad(), ctx:
    final = F.cross_entropy(model(data[0]), labels[0]).item()
taken = float(optimizer.state[net[2].weight]["step"])
print(json.dumps(dict(loss=final, norm=float(norm), steps=taken, scale=scaler.get_scale())))
"""
USUAL = {
    "imports": "",
    "options": "",
    "setup": "",
    "forward": "    with ctx:\n        loss = F.cross_entropy(model(x), y)",
    "update": """    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    norm = nn.utils.clip_grad_norm_(net.parameters(), 0.5)
    scaler.step(optimizer)
    scaler.update()""",
}
WRAPPER = """
import torch

class NativeScaler:
    def __call__(self, loss, optimizer, scaler=None, create_graph=False):
        scaler.scale(loss).backward(create_graph=create_graph)
        scaler.step(optimizer)
        scaler.update()
"""
WRAPPED = {"setup": "loss_scaler = NativeScaler()", "update": "    loss_scaler(loss, optimizer, scaler)"}
FORMS = {
    "usual": {},
    "a fused optimizer that unscales": {
        "options": ", fused=True",
        "update": "    scaler.scale(loss).backward()\n    scaler.step(optimizer)\n    scaler.update()",
    },
    "a decorated helper, and a norm by hand": {
        "setup": "@torch.autocast(device, torch.float16)\ndef forward(x, y):\n    return F.cross_entropy(model(x), y)",
        "forward": "    loss = forward(x, y)",
        "update": USUAL["update"].replace(
            "nn.utils.clip_grad_norm_(net.parameters(), 0.5)",
            "torch.stack([p.grad.norm() for p in net.parameters()]).norm()",
        ),
    },
    "a wrapper of the project's": WRAPPED | {"imports": "from misc import NativeScaler"},
    "timm's wrapper": WRAPPED
    | {"imports": "import sys; sys.path.append('../site')\nfrom timm.utils import NativeScaler"},
}
FAST = {"level": "O3", "dtype": "bf16", "graphs": True, "takeover": True}


def prepare(form=None, **parts):
    write({"train.py": TRAIN.format(**USUAL | FORMS.get(form, {}) | parts), "misc.py": WRAPPER})
    write({"../site/timm/utils.py": WRAPPER})
    shutil.copy("train.py", "original.py")


def run_like_the_original(*arguments, prepare=(with_graphs,)):
    outcome = run("train.py", *arguments, prepare=prepare)
    assert figures(outcome) == pytest.approx(figures(run("original.py", *arguments)), rel=0.03), outcome.stderr
    return outcome


@pytest.mark.parametrize("form", FORMS)
def test_a_level_takes_over(form, project):
    prepare(form)
    assert convert(**FAST).recipe.takeover
    outcome = run_like_the_original()
    events = outcome.report["events"]
    assert figures(outcome)["steps"] == 11 and torch.float16 not in outcome.products
    assert events["CUDA graph replays"] and events["weights stored in 16 bits"] == 10
    assert events["Adam steps in autohalf's kernel"] == 11 and events["GradScaler checks in one launch"] >= 10


def test_by_default_the_scripts_16_bit_type_and_its_scaler_serve(project):
    prepare()
    convert(level="O2", graphs=True, takeover=True)
    outcome = run_like_the_original()
    assert set(outcome.products) == {torch.float16} and outcome.report["events"]["CUDA graph replays"]
    assert "overflows" not in outcome.report["events"], "the loss was scaled a second time"
    assert "autohalf:" not in outcome.stderr


def test_without_a_takeover_the_precision_stays_and_the_rest_applies(project):
    prepare(options=", foreach=True")
    conversion = convert(graphs=True, compile="blocks")
    assert conversion.recipe.level == "O0" and "--level takes it over" in declined(conversion)
    outcome = run_like_the_original(prepare=(with_graphs, with_quick_compiler))
    events = outcome.report["events"]
    assert set(outcome.products) == {torch.float16} and events["CUDA graph replays"] and events["graphs compiled"]
    assert any(name.startswith("Adam steps") for name in events)


def test_a_launch_in_fp32_is_overridden_only_with_a_note(project):
    prepare()
    convert(**FAST)
    outcome = run_like_the_original("--fp32")
    assert torch.bfloat16 in outcome.products and "own autocast off, and runs at O3" in outcome.stderr
    assert set(run("train.py", "--fp32", AUTOHALF="off").products) == {torch.float32}


def test_each_resumes_from_the_others_checkpoint(project):
    prepare()
    convert(**FAST)
    for script in ("original.py", "train.py"):
        run(script, "--save", f"{script}.pt", prepare=[with_graphs])
    expected = figures(run("original.py", "--resume", "original.py.pt"))
    assert expected["steps"] == 22 and expected["scale"] == 256
    for script, other in (("original.py", "train.py"), ("train.py", "original.py")):
        found = figures(run(script, "--resume", f"{other}.pt", prepare=[with_graphs]))
        assert found == pytest.approx(expected, rel=0.03)


def test_in_bf16_the_scale_stops_growing(project):
    prepare()
    convert(level="O2", dtype="bf16", takeover=True)
    assert figures(run("train.py", "--growth-interval=1", "--steps=24"))["scale"] == LARGEST_IN_BF16


def test_clipping_of_scaled_gradients_keeps_the_scripts_type(project):
    prepare(update=USUAL["update"].replace("    scaler.unscale_(optimizer)\n", ""))
    assert "without calling its GradScaler's unscale_" in declined(convert(**FAST))
    assert set(run_like_the_original().products) == {torch.float16}


def test_a_model_that_is_called_with_autocast_off_stays_in_fp32(project):
    prepare(
        setup="""head = nn.Linear(4, 4).to(device)
def both(x):
    features = model(x)
    with torch.autocast(device, enabled=False):
        return head(features.float())""",
        forward="""    with ctx:
        scores = both(x)
    with torch.autocast(device, enabled=False):
        loss = F.cross_entropy(head(scores), y)""",
    )
    assert "switches autocast off here" in declined(convert(level="O2", dtype="bf16", takeover=True))
    assert run_like_the_original().products[torch.float32] == run("original.py").products[torch.float32]


@pytest.mark.parametrize("around", ["contextlib.nullcontext()", "torch.autocast(device, enabled=args.fp32)"])
def test_calls_outside_the_scripts_autocast_stay_in_fp32(around, project):
    prepare(
        setup="head = nn.Linear(4, 4).to(device)",
        forward=f"""    with ctx:
        scores = model(x)
    with {around}:
        loss = F.cross_entropy(head(scores.float()) + model(x), y)""",
    )
    convert(level="O3", dtype="bf16", takeover=True)
    outcome = run_like_the_original()
    assert outcome.products[torch.float32] == run("original.py").products[torch.float32]
    assert torch.bfloat16 in outcome.products and "own autocast off" not in outcome.stderr


def test_an_autocast_that_only_serves_sampling_rules_nothing_out(project):
    prepare(forward="    loss = F.cross_entropy(model(x), y)", update="    loss.backward()\n    optimizer.step()")
    lines = Path("train.py").read_text().splitlines()
    text = "\n".join(line for line in lines if not line.startswith(("scaler =", "ctx =")))
    text = text.replace("no_grad(), ctx", "no_grad(), torch.autocast(device)").replace("scaler.get_scale()", "1")
    write({"train.py": text, "original.py": text})
    assert convert(dtype="bf16").recipe.level == "O1"
    assert torch.float32 not in run_like_the_original("--fp32").products
