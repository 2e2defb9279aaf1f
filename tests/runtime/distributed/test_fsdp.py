"""Scripts that `--fsdp` has converted, against their originals in one process."""

import math
import shutil

import pytest

from autohalf.common.errors import CommandError
from helpers import run_ranks
from in_one_group import SCRIPTS, assert_same_figures, assert_trains_the_same, outcomes, prepare, run_all

pytestmark = pytest.mark.xdist_group("fsdp")  # so that one worker starts the ranks for all of these
FP32 = {"level": "O0", "fsdp": True}
BF16 = {level: {"level": level, "dtype": "bf16", "fsdp": True} for level in ("O1", "O2", "O3")}
FP16 = {level: settings | {"dtype": "fp16"} for level, settings in BF16.items()}
WITHOUT_WHOLE_WEIGHTS = [
    ("torch.zeros(1, requires_grad=True)", "torch.zeros(1)"),
    ("[*model.parameters(), offset]", "model.parameters()"),
    ("kept += [model.stem.weight.grad]", "kept += [1.0]"),
]
EVALUATES_ALONE = "    states.append(", "    os.environ.get('RANK') == '1' and evaluate(model)\n    states.append("
HAS_A_GRADIENT_ON_RANK_1 = (
    "weights = list(",
    "model.gain.grad = torch.zeros(1) if os.environ.get('RANK') == '1' else None\nweights = list(",
)
STAYS_WHOLE = {"a scalar weight": "a weight is a scalar", "a refusal on one rank": "another rank cannot shard it"}
OVERFLOW = "loss /= 3", "loss /= 1e-8 if (os.environ.get('RANK'), len(losses)) == ('1', 7) else 3"
CASES = {
    **{script: (script, FP32) for script in ("language_model", "tagger", "gan")},
    **{f"language_model at {level}": ("language_model", settings) for level, settings in BF16.items()},
    "evaluating alone in fp16": ("language_model", FP16["O3"], EVALUATES_ALONE),
    "own DDP": ("own_ddp", FP32),
    "own DDP in bf16": ("own_ddp", BF16["O3"]),
    "own DDP in fp16": ("own_ddp", FP16["O1"]),
    "tagger with compression": ("tagger", BF16["O2"] | {"compress_gradients": True}),
    "gan at O3": ("gan", BF16["O3"]),
    "experts": ("experts", FP32, *WITHOUT_WHOLE_WEIGHTS),
    "a refusal on one rank": ("language_model", FP32, HAS_A_GRADIENT_ON_RANK_1),
    "a scalar weight": ("language_model", FP32, ("torch.ones(1)", "torch.ones(())")),
}
RESUMED = {
    "language_model": CASES["language_model"],
    "own DDP": CASES["own DDP"],
    "ddp without shards": ("language_model", {"level": "O0"}),
    "own DDP without shards": ("own_ddp", {"level": "O0", "ddp": False}),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("sharded")


@pytest.fixture(scope="module")
def sharded(folder):
    return outcomes(
        folder,
        CASES | RESUMED | {"overflow": ("tagger", FP16["O2"], ("import torch\n", "import os, torch\n"), OVERFLOW)},
    )


def test_an_overflow_on_one_rank_skips_one_step_on_both(sharded):
    _, first, second = sharded["overflow"]
    assert first["figures"] == second["figures"] and first["skipped_steps"] == second["skipped_steps"] == 1
    assert all(map(math.isfinite, first["figures"]["weights"]))


@pytest.mark.parametrize("name", CASES)
def test_two_ranks_train_as_one_process(name, sharded):
    assert_trains_the_same(sharded[name], CASES[name][1])
    found = sharded[name][1]
    assert ("models sharded" in found["events"]) != (name in STAYS_WHOLE)
    assert STAYS_WHOLE.get(name, "") in " ".join(found["notes"])


@pytest.fixture(scope="module")
def resumed(folder, sharded):
    """From the checkpoints of two ranks: the original alone, and three ranks. Also the original from its own."""
    for name, (script, _) in RESUMED.items():
        plain = (SCRIPTS / f"{script}.py").read_text()
        (original,) = (path.parent for path in folder.glob(f"{script} [0-9]*/train.py") if path.read_text() == plain)
        for copy, source in ((f"{name} from ranks", folder / name), (f"{name} from itself", original)):
            prepare(folder, copy, script)
            shutil.copy(source / "last.pt", folder / copy)
    names = [f"{name} from {source}" for name in RESUMED for source in ("ranks", "itself")]
    return run_all(folder, names, 0, CUDA_VISIBLE_DEVICES="")[0] | run_all(folder, RESUMED, 3)[0]


@pytest.mark.parametrize("name", RESUMED)
def test_a_checkpoint_resumes_in_the_original_and_on_three_ranks(name, resumed):
    assert_same_figures(resumed[f"{name} from ranks"], resumed[f"{name} from itself"], 1e-5)
    assert_same_figures(resumed[name], resumed[f"{name} from itself"], 1e-5)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "model.load_state_dict(states[0])",
            "os.environ['RANK'] == '0' and model.load_state_dict(states[0])",
            "loads a state dict alone",
        ),
        (
            "x = self.blocks[0](self.embed(tokens))",
            "x = self.blocks[int(os.environ['RANK'])](self.embed(tokens))",
            "calls Block alone",
        ),
    ],
)
def test_ranks_that_part_ways_fail_and_do_not_hang(old, new, message, tmp_path):
    prepare(tmp_path, "case", "language_model", (old, new), **FP32)
    with pytest.raises(AssertionError, match=message):
        run_ranks(tmp_path / "case" / "train.py", counting=False)


STEP = "        optimizer.step()\n"


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("torch.optim.AdamW", "torch.optim.Adafactor", "Adafactor may need whole weights"),
        ("use_reentrant=False", "use_reentrant=True", "reentrant"),
        (STEP, STEP + "        print(weights[0].grad.norm())\n", "reads a gradient"),
        (STEP, STEP + "        for w in model.parameters(): w.data.clamp_(-1, 1)\n", "goes through the weights"),
        (
            "    with torch.no_grad():\n",
            "    print(model.head.weight.std())\n    with torch.no_grad():\n",
            "outside the model",
        ),
        (STEP, STEP + "        loss = loss + sum(w.square().mean() for w in weights)\n", "goes through the weights"),
        (STEP, STEP + "        for _, v in model.state_dict().items(): v.clamp_(-1, 1)\n", "only a copy"),
        (STEP, STEP + "        state = model.state_dict()\n        state['gain'] *= 0.9\n", "only a copy"),
        ("copy.deepcopy(model.state_dict())", "copy.deepcopy(model)", "deepcopy needs the whole model"),
        ('"model": model.state_dict()', '"model": model', "pickles the model"),
        ("model.load_state_dict(states[0])", "model.blocks[0].out(text)", "goes round"),
        ("        q, k, v =", "        self.out.weight.data.mul_(0.9)\n        q, k, v =", "write through `.data`"),
        ("torch.manual_seed(0)", "torch.distributed.init_process_group()", "its own process group"),
    ],
)
def test_what_cannot_be_sharded_is_declined(old, new, reason, tmp_path):
    with pytest.raises(CommandError, match=rf"{reason}.*train.py:\d+\)"):
        prepare(tmp_path, "case", "language_model", (old, new), **FP32)


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("        barrier()", "        dist.send(total, 0)", "waits in send"),
        ("schedule = ", "model.register_comm_hook(None, hook)\nschedule = ", "communication hook"),
        ("    if rank == 0:\n", "    if rank == 0:\n        net.load_state_dict(best)\n", "loads a state dict alone"),
    ],
)
def test_what_a_scripts_own_ranks_cannot_do_with_shards_is_declined(old, new, reason, tmp_path):
    with pytest.raises(CommandError, match=rf"{reason}.*train.py:\d+\)"):
        prepare(tmp_path, "case", "own_ddp", (old, new), **FP32)
