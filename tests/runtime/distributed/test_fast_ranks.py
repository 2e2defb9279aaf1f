"""Graphs, compiled code and O3 on two ranks, against the original in one process."""

import concurrent.futures
import os
import shutil

import pytest

from in_one_group import (
    assert_same_figures,
    assert_trains_the_same,
    outcomes,
    run_all,
    start_side_by_side,
    told,
    with_emulated_gpu,
    with_small_buckets,
)

pytestmark = pytest.mark.xdist_group("fast_ranks")  # so that one worker starts the ranks for all of these
GRAPHS = {"level": "O3", "dtype": "bf16", "graphs": True}
FASTEST = GRAPHS | {"compile": "blocks", "whole_step": True}
COMPRESSED = {"compress_gradients": True}
IN_FP16 = {"level": "O2", "dtype": "fp16", "graphs": True}
IMPORT = ("import torch\n", "import os\n\nimport torch\n")
EVEN_TARGETS = (".masked_fill(torch.rand(64) < 0.3, -100)", "")
# Reading a tensor's value refuses the graph.
REFUSED_ON_RANK_1 = (
    "        return x + self",
    "        os.environ.get('RANK') == '1' and x.sum().item()\n        return x + self",
)
ONE_MODEL_AN_EPOCH = [
    (
        "    for number,",
        "    model = Tagger()\n    optimizer = torch.optim.SGD(model.parameters(), 0.1)\n    for number,",
    ),
    ("            schedule.step()\n", ""),
]
NOW_AND_THEN_TWO_PASSES = [
    ("        optimizer.zero_grad()\n", "        len(losses) % 3 == 1 or optimizer.zero_grad()\n"),
    ("        losses.append(", "        kept.append(model[2].bias.grad)\n        losses.append("),
    ("losses = []", "losses, kept = [], []"),
    ('"losses": losses, ', '"losses": losses, "kept": kept, '),
]
# The original leaves out the step that the overflow costs.
OVERFLOW_ON_RANK_1 = [
    IMPORT,
    ("loss.backward()", "(loss * (1e8 if (os.environ.get('RANK'), len(losses)) == ('1', 10) else 1)).backward()"),
    ("optimizer.step()", "('RANK' in os.environ or len(losses) != 10) and optimizer.step()"),
    ('"losses": losses, ', ""),
]
KEEPS_ITS_COPIES = (
    "RESULT =",
    "from autohalf.runtime.core.state import runtime\n"
    "assert not any(state.is_exposed for state in runtime.weights.values())\nRESULT =",
)
OWN_COMPILE = ("model = Tagger()", "model = torch.compile(Tagger(), backend='eager')")
OWN_DDP = [
    IMPORT,
    EVEN_TARGETS,
    (
        "optimizer = torch",
        "rank, size = int(os.environ.get('RANK', 0)), int(os.environ.get('WORLD_SIZE', 1))\nif size > 1:\n    torch.distributed.is_initialized() or torch.distributed.init_process_group('gloo')\n    model = nn.parallel.DistributedDataParallel(model)\noptimizer = torch",
    ),
    (
        "        optimizer.zero_grad()\n",
        "        x, y = x.chunk(size)[rank], y.chunk(size)[rank]\n        optimizer.zero_grad()\n",
    ),
    ('"losses": losses, ', ""),
]
DOUBLES_A_WEIGHT = (
    "        losses.append(",
    "        with torch.no_grad():\n            *_, head, _ = model.parameters()\n"
    "            len(losses) % 4 == 2 and (torch.distributed.all_reduce(head) if size > 1 else head.mul_(2))\n"
    "        losses.append(",
)
KEEPS_LOGITS = [
    ("losses = []", "losses, kept = [], []"),
    ("        loss = F.", "        kept.append(logits[0].detach().clone())\n        loss = F."),
    ("        losses.append(", "        size > 1 and torch.distributed.broadcast(kept[-1], 0)\n        losses.append("),
    ('"weights"', '"logits": kept, "weights"'),
]
REPLAYS, COMPILED, O3 = "CUDA graph replays", "graphs compiled", "weights stored in 16 bits"
SHARDED, IN_PLACE = "models sharded", "replayed gradients summed in place"
# With the events that each rank has to count.
CASES = {
    "graphs in fp32": (("classifier", {"level": "O0", "graphs": True}), [REPLAYS], [REPLAYS]),
    "all of them": (("classifier", FASTEST, EVEN_TARGETS), [REPLAYS, COMPILED, O3], [REPLAYS, COMPILED, O3]),
    "compressed": (("classifier", GRAPHS | COMPRESSED, KEEPS_ITS_COPIES), [REPLAYS, O3], [REPLAYS, O3]),
    "accumulation": (("classifier", {"level": "O0", "graphs": True}, *NOW_AND_THEN_TWO_PASSES), [REPLAYS], [REPLAYS]),
    "uneven targets in a step": (
        ("classifier", {"level": "O0", "graphs": True, "whole_step": True}),
        [REPLAYS],
        [REPLAYS],
    ),
    "uneven targets in a traced step": (
        ("classifier", {"level": "O0", "whole_step": True, "chunk_loss": True}, ("Linear(16, 4)", "Linear(16, 2048)")),
        [],
        [],
    ),
    "uneven targets in a model": (("tagger", {"level": "O0", "graphs": True}), [], []),
    "a second such model": (("tagger", {"level": "O0", "graphs": True}, *ONE_MODEL_AN_EPOCH), [], []),
    "the script's own compile": (("tagger", {"level": "O0"}, OWN_COMPILE), [], []),
    "fp16": (("classifier", IN_FP16, *OVERFLOW_ON_RANK_1), [REPLAYS], [REPLAYS]),
    "BatchNorm beside a graph": (("gan", {"level": "O0", "graphs": True, "whole_step": True}), [REPLAYS], [REPLAYS]),
    "a refusal on one rank": (("classifier", GRAPHS, IMPORT, REFUSED_ON_RANK_1), [REPLAYS, O3], [O3]),
    "a refusal on one rank in fp16": (("classifier", IN_FP16, IMPORT, REFUSED_ON_RANK_1), [REPLAYS], []),
    "own DDP": (("classifier", FASTEST | {"ddp": False}, *OWN_DDP), [REPLAYS, COMPILED, O3], [REPLAYS, COMPILED, O3]),
    "own DDP with a collective that writes to a weight": (
        ("classifier", GRAPHS | {"ddp": False}, *OWN_DDP, DOUBLES_A_WEIGHT, *KEEPS_LOGITS),
        [REPLAYS, O3],
        [REPLAYS, O3],
    ),
    "own DDP with a refusal": (("classifier", IN_FP16 | {"ddp": False}, *OWN_DDP, REFUSED_ON_RANK_1), [REPLAYS], []),
}


@pytest.fixture(scope="module")
def fast(tmp_path_factory):
    cases = {name: case for name, (case, *_) in CASES.items()}
    return outcomes(tmp_path_factory.mktemp("fast"), cases, prepare=[with_emulated_gpu, with_small_buckets])


@pytest.mark.parametrize("name", CASES)
def test_two_ranks_train_as_one_process(name, fast):
    case, *expected = CASES[name]
    assert_trains_the_same(fast[name], case[1])
    for rank, events in zip(fast[name][1:], expected, strict=True):
        assert rank["events"].keys() & {REPLAYS, COMPILED, O3} == set(events), rank["notes"]


@pytest.mark.parametrize("name", ["graphs in fp32", "all of them", "compressed", "accumulation", "fp16"])
def test_replayed_gradients_are_summed_in_place(name, fast):
    assert fast[name][1]["events"][IN_PLACE] >= 4


CLASSIFIER_ON_GPU = [
    ("nn.Linear(16, 4))", "nn.Linear(16, 4)).cuda()"),
    ("TensorDataset(features, labels)", "TensorDataset(features.cuda(), labels.cuda())"),
]
GAN_ON_GPU = [
    ("(45, 6) + 1, torch.randn(45, 4))", "(45, 6).cuda() + 1, torch.randn(45, 4).cuda())"),
    ("nn.Linear(16, 6))", "nn.Linear(16, 6)).cuda()"),
    ("nn.Linear(16, 1))", "nn.Linear(16, 1)).cuda()"),
]
OWN_DDP_ON_GPU = [
    ("size > 1", "'RANK' in os.environ"),
    ('"gloo"', '"nccl"'),
    ("12, 16)", "12, 16).cuda()"),
    ("Block(), Block())", "Block(), Block()).cuda()"),
    ("Parallel(net)", "Parallel(net, device_ids=[torch.cuda.current_device()])"),
]
LANGUAGE_MODEL_ON_GPU = [("model = Model()", "model = Model().cuda()"), ("(7)) % 11", "(7)).cuda() % 11")]
RESUMED = {
    "ddp with a checkpoint": (("language_model", {"level": "O0"}, *LANGUAGE_MODEL_ON_GPU), [], []),
    "fsdp with a checkpoint": (
        ("language_model", {"level": "O0", "fsdp": True}, *LANGUAGE_MODEL_ON_GPU),
        [SHARDED],
        [SHARDED],
    ),
}
SHARDED_IN_16_BITS = {
    "two shards at O3": ({"level": "O3", "dtype": "bf16"},),
    "two shards in fp16": ({"level": "O2", "dtype": "fp16"}, *OVERFLOW_ON_RANK_1),
}
SHARING_A_CARD = {
    **RESUMED,
    **{
        name: (("classifier", settings | {"fsdp": True}, *edits, *CLASSIFIER_ON_GPU), [SHARDED], [SHARDED])
        for name, (settings, *edits) in SHARDED_IN_16_BITS.items()
    },
    **{
        name: ((*CASES[name][0], *CLASSIFIER_ON_GPU), *CASES[name][1:])
        for name in ("uneven targets in a step", "fp16", "a refusal on one rank", "all of them", "own DDP")
    },
    "SyncBatchNorm": (("gan", {"level": "O0"}, *GAN_ON_GPU), [], []),
    "SyncBatchNorm in bf16": (("gan", {"level": "O2", "dtype": "bf16"}, *GAN_ON_GPU), [], []),
}
OVER_NCCL = {
    "fsdp": (("classifier", {"level": "O0", "fsdp": True}, *CLASSIFIER_ON_GPU), [SHARDED]),
    "fsdp at O3": (("classifier", {"level": "O3", "dtype": "bf16", "fsdp": True}, *CLASSIFIER_ON_GPU), [SHARDED]),
    "fsdp in fp16": (("classifier", {"level": "O2", "dtype": "fp16", "fsdp": True}, *CLASSIFIER_ON_GPU), [SHARDED]),
    "fsdp for own DDP": (("own_ddp", {"level": "O0", "fsdp": True}, *OWN_DDP_ON_GPU), [SHARDED]),
    "ddp": (("classifier", GRAPHS, *CLASSIFIER_ON_GPU), [REPLAYS, O3, IN_PLACE]),
    "compressed": (("classifier", FASTEST | COMPRESSED, EVEN_TARGETS, *CLASSIFIER_ON_GPU), [REPLAYS, IN_PLACE]),
}


def on_one_card():
    card = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    return {"CUDA_VISIBLE_DEVICES": card, "TORCHINDUCTOR_COMPILE_THREADS": "1"}


@pytest.fixture(scope="module")
def gpu_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("gpu")


@pytest.fixture(scope="module")
def on_gpu(request, gpu_folder):
    """The selected cases all start at once, as most of their time goes into importing torch and compiling."""
    selected = [item.callspec.params["name"] for item in request.session.items if "on_gpu" in item.fixturenames]
    cases = {name: (case, {"count": 2, "AUTOHALF_BACKEND": "gloo"}) for name, (case, *_) in SHARING_A_CARD.items()}
    cases |= {name: (case, {"count": 1, "NCCL_DEBUG": "WARN"}) for name, (case, _) in OVER_NCCL.items()}
    with concurrent.futures.ThreadPoolExecutor(len(cases) + 1) as pool:
        yield start_side_by_side(gpu_folder, {name: cases[name] for name in selected}, pool, **on_one_card())


def assert_ran_on_gpu(outcome, case, *expected):
    assert_trains_the_same(outcome, case[1])
    for rank, events in zip(outcome[1:], expected, strict=True):
        assert not set(events) - rank["events"].keys(), told(rank)


@pytest.mark.gpu
@pytest.mark.parametrize("name", OVER_NCCL)
def test_one_rank_over_nccl(name, on_gpu):
    assert_ran_on_gpu(on_gpu(name), *OVER_NCCL[name])


@pytest.mark.gpu
@pytest.mark.parametrize("name", SHARING_A_CARD)
def test_two_ranks_that_share_a_card_over_gloo(name, on_gpu):
    assert_ran_on_gpu(on_gpu(name), *SHARING_A_CARD[name])


@pytest.mark.gpu
@pytest.mark.parametrize("name", RESUMED)
def test_a_checkpoint_of_two_ranks_on_a_card_resumes_in_the_original_and_on_three(name, on_gpu, gpu_folder):
    on_gpu(name)
    original, from_ranks = f"{name} before", f"{name} from ranks"
    shutil.copytree(gpu_folder / original, gpu_folder / from_ranks)
    shutil.copy(gpu_folder / name / "last.pt", gpu_folder / from_ranks)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        ranks = pool.submit(run_all, gpu_folder, [name], 3, AUTOHALF_BACKEND="gloo", **on_one_card())
        (alone,) = run_all(gpu_folder, [original, from_ranks], 0, **on_one_card())
    assert_same_figures(alone[from_ranks], alone[original], 1e-5)
    assert_ran_on_gpu((alone[original], *(rank[name] for rank in ranks.result())), *RESUMED[name], RESUMED[name][1])
