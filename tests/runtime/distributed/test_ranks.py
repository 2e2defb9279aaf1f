"""Two real ranks over gloo against one process."""

import json
import os
from pathlib import Path

import pytest
import torch

from autohalf.common.errors import CommandError
from helpers import convert, declined, run, run_ranks, write

LEVELS = [(level, dtype) for level in ("O1", "O2", "O3") for dtype in ("bf16", "fp16")]

OWN_DDP = """
import contextlib, json, os, sys, torch
from torch import nn
rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.spare = nn.Sequential(nn.Linear(16, 32), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, 4)), nn.Linear(4, 4)
    def forward(self, x, step):
        return self.spare(self.body(x)) if step % 3 == 2 else self.body(x)
torch.manual_seed(0)
net = model = Net()
data = torch.randn(16, 2, 2, 8, 16)
if size > 1:
    torch.distributed.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(net, find_unused_parameters=True)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
steps = range(12)
if os.path.exists("state.pt"):
    saved, steps = torch.load("state.pt"), range(12, 16)
    net.load_state_dict(saved["net"]); optimizer.load_state_dict(saved["optimizer"])
skipped = []
for step in steps:
    before = net.body[0].weight.detach().clone()
    optimizer.zero_grad()
    for part in range(2):
        x = data[step, part, rank] if size > 1 else data[step, part].flatten(0, 1)
        with model.no_sync() if size > 1 and part == 0 else contextlib.nullcontext():
            loss = (model(x, step) - x[:, :4]).square().mean() / 2
            (loss * (1e8 if "overflow" in sys.argv and (rank, step, part) == (size - 1, 7, 0) else 1)).backward()
    if step == steps[0]:
        gradient = net.body[0].weight.grad.flatten().tolist()
    optimizer.step()
    skipped += [step] if torch.equal(before, net.body[0].weight) else []
with torch.no_grad():
    final = (net(data, 0) - data[..., :4]).square().mean().item()
if "save" in sys.argv and rank == 0:
    torch.save({"net": net.state_dict(), "optimizer": optimizer.state_dict()}, "state.pt")
print(json.dumps({"gradient": gradient, "final": final, "skipped": skipped, "weight": net.body[0].weight.tolist()}))
"""


def result(outcome):
    return json.loads(outcome.stdout.splitlines()[-1])


def assert_alike(found, expected, within=0.02):
    gradients = [torch.tensor(figures["gradient"]) for figures in (found, expected)]
    assert (gradients[0] - gradients[1]).norm() <= within * gradients[1].norm()
    assert found["final"] == pytest.approx(expected["final"], rel=within)


@pytest.mark.parametrize(("level", "dtype", "compress"), [(*pair, False) for pair in LEVELS] + [("O2", "fp16", True)])
def test_a_scripts_own_ddp_matches_one_process_and_resumes(level, dtype, compress, project):
    write({"train.py": OWN_DDP, "original.py": OWN_DDP})
    expected = result(run("original.py"))
    convert(level=level, dtype=dtype, compress_gradients=compress)
    first, second = run_ranks("train.py", "save")
    assert (
        first.stdout == second.stdout and first.products[getattr(torch, {"bf16": "bfloat16", "fp16": "float16"}[dtype])]
    )
    assert_alike(result(first), expected)
    exchanged = torch.tensor(result(first)["gradient"])
    assert torch.equal(exchanged.bfloat16().float(), exchanged) == compress
    assert_alike(result(run_ranks()[0]), result(run("original.py")), within=0.03)


@pytest.mark.parametrize("level", ["O1", "O2", "O3"])
def test_an_overflow_on_one_rank_skips_the_step_on_all(level, project):
    write({"train.py": OWN_DDP})
    convert(level=level, dtype="fp16")
    first, second = map(result, run_ranks("train.py", "overflow"))
    assert first == second and first["skipped"] == [7]
    assert_alike(first, result(run("train.py", "overflow")))


ONE_PROCESS = """
import json, os, sys, torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split
torch.manual_seed(0)
if os.path.exists("out"):
    raise SystemExit("the output folder is in use")
os.mkdir("out")
features = torch.randn(81, 16)
train, held_out = random_split(TensorDataset(features, features[:, :4].argmax(1)), [65, 16])
loader = DataLoader(train, batch_size=13 if "uneven" in sys.argv else 16, shuffle=True)
net = nn.DataParallel(nn.Sequential(nn.Linear(16, 32), {middle}, nn.ReLU(), nn.Linear(32, 4)))
temperature = nn.Parameter(torch.ones(()))
optimizer = torch.optim.SGD([*net.parameters(), temperature], lr=0.1, momentum=0.9)
losses, gradient = [], None
for epoch in range(3):
    for x, y in loader:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(net(x) * temperature, y)
        if "overflow" in sys.argv and os.environ.get("RANK") != "0":
            loss = loss * (1e8 if len(losses) == 7 else 1)
        loss.backward()
        gradient = gradient or net.module[0].weight.grad.flatten().tolist()
        optimizer.step()
        losses.append(loss.item())
    with open("out/log.txt", "a") as log:
        print("epoch", epoch, file=log)
    torch.save(net.state_dict(), "out/net.pt")
net.load_state_dict(torch.load("out/net.pt"))
net.eval()
with torch.no_grad():
    final = nn.functional.cross_entropy(net(features), features[:, :4].argmax(1)).item()
print(json.dumps({{"gradient": gradient, "final": final, "losses": losses, "keys": list(net.state_dict())}}))
"""


def fresh(outcome):
    assert Path("out/log.txt").read_text() == "epoch 0\nepoch 1\nepoch 2\n"
    for path in (*Path("out").iterdir(), Path("out")):
        path.rmdir() if path.is_dir() else path.unlink()
    return result(outcome)


@pytest.mark.parametrize(
    ("middle", "argument", "count"),
    [
        ("nn.LayerNorm(32)", "with a last batch of one", 2),
        ("nn.BatchNorm1d(32)", "uneven", 2),
        ("type('Norm', (nn.BatchNorm1d,), {})(32)", "uneven", 2),
        ("nn.Tanh()", "uneven", 3),
    ],
)
def test_ddp_in_fp32_computes_what_one_process_does(middle, argument, count, project):
    write({"train.py": ONE_PROCESS.format(middle=middle)})
    expected = fresh(run("train.py", argument, CUDA_VISIBLE_DEVICES=""))
    convert(level="O0", ddp=True)
    assert not convert(level="O0", ddp=True).changes
    first, *others = run_ranks("train.py", argument, count=count)
    for found in (fresh(first), fresh(run("train.py", argument, CUDA_VISIBLE_DEVICES=""))):
        assert_alike(found, expected, within=1e-4)
        assert found["losses"] == pytest.approx(expected["losses"], rel=1e-3) and found["keys"] == expected["keys"]
    assert not any(other.stdout for other in others)
    convert(rules=())
    assert Path("train.py").read_text() == ONE_PROCESS.format(middle=middle).lstrip("\n")


@pytest.mark.parametrize(
    ("level", "dtype", "argument"), [(*pair, "uneven") for pair in LEVELS] + [("O2", "fp16", "overflow")]
)
def test_ddp_in_16_bits(level, dtype, argument, project):
    write({"train.py": ONE_PROCESS.format(middle="nn.LayerNorm(32)").replace("nn.ReLU", "nn.GELU")})
    expected = fresh(run("train.py", argument, CUDA_VISIBLE_DEVICES=""))
    convert(level=level, dtype=dtype, ddp=True, compress_gradients=level == "O3")
    if argument == "overflow":
        expected = fresh(run("train.py", argument, CUDA_VISIBLE_DEVICES=""))
    assert_alike(fresh(run_ranks("train.py", argument)[0]), expected, within=0.03)


@pytest.mark.parametrize("options", ["ignore_index=0", "weight=torch.arange(1.0, 5), label_smoothing=0.1"])
def test_ignored_and_weighed_targets_count_over_the_whole_batch(options, project):
    write(
        {"train.py": ONE_PROCESS.format(middle="nn.Tanh()").replace("temperature, y)", f"temperature, y, {options})")}
    )
    expected = fresh(run("train.py", "uneven", CUDA_VISIBLE_DEVICES=""))
    convert(level="O0", ddp=True)
    assert_alike(fresh(run_ranks("train.py", "uneven")[0]), expected, within=1e-4)


@pytest.mark.parametrize(("level", "dtype", "within"), [("O0", "auto", 1e-4), ("O2", "fp16", 0.03)])
def test_accumulated_and_hooked_gradients_match_one_process(level, dtype, within, project):
    script = ONE_PROCESS.format(middle="nn.Tanh()").replace("lr=0.1", "lr=0.03")
    script = script.replace("optimizer.zero_grad()", "len(losses) % 3 or optimizer.zero_grad()")
    script = script.replace("gradient or net", "gradient if len(losses) != 2 else net")
    script = script.replace("losses, gr", "net.module[0].weight.register_hook(lambda g: g.tril())\nlosses, gr")
    write({"train.py": script.replace("optimizer.step()", "len(losses) % 3 == 2 and optimizer.step()")})
    expected = fresh(run("train.py", "uneven", CUDA_VISIBLE_DEVICES=""))
    convert(level=level, dtype=dtype, ddp=True)
    assert_alike(fresh(run_ranks("train.py", "uneven", count=3)[0]), expected, within=within)


PHASES = """
import json, torch
from torch.utils.data import DataLoader
torch.manual_seed(0)
net = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
def make(count): return DataLoader(torch.randn(count, 4), batch_size=8, shuffle=True, num_workers=1)
loaders, seen = {"train": make(32), "val": make(20)}, []
for phase in ("train", "val", "train"):
    batches = enumerate(loaders[phase])
    for index, x in batches:
        loss = net(x).square().mean()
        seen.append(len(x))
        if phase == "train":
            loss.backward(); optimizer.step(); optimizer.zero_grad()
print(json.dumps([seen, [len(x) for x in loaders["train"]], loss.item()]))
"""


def test_only_training_batches_are_divided(project):
    write({"train.py": PHASES})
    expected = result(run())
    convert(level="O0", ddp=True)
    seen, again, loss = result(run_ranks()[0])
    assert (
        seen == [4, 4, 4, 4, 8, 8, 4, 4, 4, 4, 4] and again == [8] * 4 and loss == pytest.approx(expected[2], rel=1e-4)
    )


def test_ranks_that_drift_apart_are_stopped(project):
    script = ONE_PROCESS.format(middle="nn.Tanh()")
    write(
        {
            "train.py": script.replace(
                "optimizer.step()", "optimizer.param_groups[0].update(lr=x.std().item() / 9); optimizer.step()"
            )
        }
    )
    convert(level="O0", ddp=True)
    with pytest.raises(AssertionError, match="drifted apart"):
        run_ranks()


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("(1)), [65", "(1).add(int(os.environ['RANK'])) % 4), [65", r"different data.*tensors\[1\]"),
        ("shuffle=True", "shuffle=True, generator=torch.Generator().manual_seed(os.getpid())", "shuffle differently"),
    ],
)
def test_ranks_with_other_samples_are_stopped(old, new, reason, project):
    write({"train.py": ONE_PROCESS.format(middle="nn.Tanh()").replace(old, new)})
    convert(level="O0", ddp=True)
    with pytest.raises(AssertionError, match=reason):
        run_ranks(counting=False)


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("temperature, y)", "temperature, y, reduction='sum')", "sums over the batch"),
        ("net(x) * temperature", "net(x) @ net(x).T", "compares the samples"),
        ("temperature, y)", "temperature, y, reduction='none').sum() / (y > 0).sum()", "divides by a count"),
        ("for x, y in loader", "for x, y in zip(features, features)", "do not plainly come from a DataLoader"),
        ('batch_size=13 if "uneven" in sys.argv else 16, ', "", "hold one item"),
        ("optimizer.zero_grad()", "if x.size(0) < 16: continue", "skip a batch"),
        ("nn.Linear(32, 4)))", "nn.Linear(32, 4)), device_ids=[0, 1])", "names its cards"),
        ("loss.backward()", "loss.backward(torch.ones(()))", "plain backward"),
        ("torch.optim.SGD", "torch.optim.LBFGS", "LBFGS"),
        ("losses, gr", "for p in net.parameters(): p.register_hook(lambda g: g.clamp(-1, 1))\nlosses, gr", "share"),
        ("losses, gr", "def unit(g): return g / g.norm()\nnet.module[0].bias.register_hook(unit)\nlosses, gr", "share"),
        ("losses, gr", "temperature.register_post_accumulate_grad_hook(update)\nlosses, gr", "share"),
    ],
)
def test_what_cannot_be_divided_is_declined(old, new, reason, project):
    script = ONE_PROCESS.format(middle="nn.Tanh()")
    write({"train.py": script.replace(old, new)})
    with pytest.raises(CommandError, match=rf"{reason}.*\(train.py:\d+\)"):
        convert(ddp=True)


def test_a_configured_batch_size_that_shapes_a_tensor_is_declined(project):
    script = ONE_PROCESS.format(middle="nn.Tanh()").replace('13 if "uneven" in sys.argv else 16', "size")
    write({"train.py": "size = 16\n" + script.replace("net(x)", "net(x.view(size, -1))")})
    with pytest.raises(CommandError, match="size shapes a tensor"):
        convert(ddp=True)


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("net = torch.nn.DataParallel(net)", "convert --ddp"),
        ("from torch.distributed.fsdp import fully_shard; fully_shard(net)", "mp_policy=MixedPrecisionPolicy"),
        (
            "from torch.distributed.fsdp import FullyShardedDataParallel as F; net = F(net)",
            "mixed_precision=MixedPrecision",
        ),
        ("import deepspeed; net, *_ = deepspeed.initialize(model=net)", '"bf16": {"enabled": true}'),
    ],
)
def test_other_engines_get_their_own_advice(line, advice, project):
    write(
        {
            "train.py": f"import torch\nnet = torch.nn.Linear(2, 2)\n{line}\nfor x in data:\n    net(x).sum().backward()\n"
        }
    )
    conversion = convert()
    assert advice in declined(conversion) and bool(conversion.changes) == ("DataParallel(net)" in line)


@pytest.mark.gpu
def test_one_rank_over_nccl(project):
    script = ONE_PROCESS.format(middle="nn.LayerNorm(32)").replace("16)\ntrain", "16).cuda()\ntrain")
    write({"train.py": script.replace("4)))\n", "4))).cuda()\n").replace("ones(())", "ones((), device='cuda')")})
    expected = fresh(run())
    convert(level="O2", dtype="bf16", ddp=True, graphs=True)
    (rank,) = run_ranks(count=1, counting=False, CUDA_VISIBLE_DEVICES=os.environ.get("CUDA_VISIBLE_DEVICES", "0"))
    assert_alike(fresh(rank), expected, within=0.05)
