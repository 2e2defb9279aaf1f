"""Scripts that `--ddp` has converted, on two ranks, against their originals in one process."""

import json

import pytest

from helpers import convert, run_ranks, write
from in_one_group import assert_trains_the_same, outcomes

pytestmark = pytest.mark.xdist_group("exchange")  # so that one worker starts the ranks for all of these
FP32, BF16, FP16 = {"level": "O0"}, {"level": "O2", "dtype": "bf16"}, {"level": "O2", "dtype": "fp16"}
EAGER = {
    **{script: (script, FP32) for script in ("gan", "tagger", "experts", "stages", "alone", "loaders")},
    **{f"{script} in fp16": (script, FP16) for script in ("gan", "tagger", "experts")},
    "stages in bf16": ("stages", BF16),
    "tagger with compression": ("tagger", {**BF16, "compress_gradients": True}),
}

# In the middle of an accumulation, whose exchange is put off.
OVERFLOW = "loss /= 3", "loss /= 1e-8 if (os.environ.get('RANK'), len(losses)) == ('1', 7) else 3"
KEEPS_A_ROW = [
    ("        self.norm, self.up", "        self.register_buffer('row', torch.zeros(16))\n        self.norm, self.up"),
    ("        return x + self", "        self.row.copy_(x[0].detach())\n        return x + self"),
]


@pytest.fixture(scope="module")
def eager(tmp_path_factory):
    overflow = "tagger", FP16, ("import torch\n", "import os, torch\n"), OVERFLOW
    buffered = "classifier", FP32, *KEEPS_A_ROW
    return outcomes(tmp_path_factory.mktemp("eager"), EAGER | {"overflow": overflow, "buffer": buffered})


def test_an_overflow_on_one_rank_skips_one_step_on_both(eager):
    _, first, second = eager["overflow"]
    assert first["figures"] == second["figures"] and first["skipped_steps"] == second["skipped_steps"] == 1


@pytest.mark.parametrize("name", EAGER)
def test_two_ranks_train_as_one_process(name, eager):
    assert_trains_the_same(eager[name], EAGER[name][1])
    assert eager[name][1]["events"]["buckets of gradients exchanged"]


def test_a_buffer_that_follows_a_ranks_own_samples_gets_a_note(eager):
    noted = [name for name, (_, first, _) in eager.items() if "differs among the ranks" in " ".join(first["notes"])]
    assert noted == ["buffer"]


def test_accumulation_exchanges_once_a_step(eager):
    events = eager["tagger"][1]["events"]
    assert events["backward passes without an exchange"] >= 8 and events["buckets of gradients exchanged"] <= 14


def test_what_cannot_overlap_says_why(eager):
    causes = {name: [refusal["cause"] for refusal in eager[name][1]["refusals"]] for name in ("stages", "gan")}
    assert "CheckpointFunction may run a backward pass of its own" in causes["stages"]
    assert not any("backward pass" in cause for cause in causes["gan"])


WIDE = """
import json, torch
from torch.utils.data import DataLoader
torch.manual_seed(0)
net = torch.nn.Sequential(torch.nn.Linear(4, 1024), torch.nn.Linear(1024, 1024), torch.nn.Linear(1024, 1024))
for x in DataLoader(torch.randn(8, 4), batch_size=4):
    net.zero_grad()
    loss = net(x).square().mean()
    with torch.profiler.profile() as trace:
        loss.backward()
events = trace.events()
of_buckets = [e for e in events if e.name == "c10d::allreduce_" and e.cpu_parent and "AccumulateGrad" in e.cpu_parent.name]
products = [e for e in events if e.name == "AddmmBackward0"]
print(json.dumps([min(e.time_range.start for e in of_buckets), max(e.time_range.start for e in products)]))
"""


def test_all_reduce_starts_before_the_backward_pass_ends(project):
    write({"train.py": WIDE})
    convert(level="O0", ddp=True)
    first_all_reduce, last_product = json.loads(run_ranks(counting=False)[0].stdout)
    assert first_all_reduce < last_product
