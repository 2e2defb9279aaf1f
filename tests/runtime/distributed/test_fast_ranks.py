"""Graphs, compiled code and O3 on two ranks, against the original in one process."""

import os

import pytest

from in_one_group import assert_trains_the_same, outcomes, with_emulated_gpu

pytestmark = pytest.mark.xdist_group("fast_ranks")  # so that one worker starts the ranks for all of these
GRAPHS = {"level": "O3", "dtype": "bf16", "graphs": True}
FASTEST = GRAPHS | {"compile": "blocks", "whole_step": True}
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
REPLAYS, COMPILED, O3 = "CUDA graph replays", "graphs compiled", "weights stored in 16 bits"
# With the events that each rank has to count.
CASES = {
    "graphs in fp32": (("classifier", {"level": "O0", "graphs": True}), [REPLAYS], [REPLAYS]),
    "all of them": (("classifier", FASTEST, EVEN_TARGETS), [REPLAYS, COMPILED, O3], [REPLAYS, COMPILED, O3]),
    "uneven targets in a step": (
        ("classifier", {"level": "O0", "graphs": True, "whole_step": True}),
        [REPLAYS],
        [REPLAYS],
    ),
    "uneven targets in a model": (("tagger", {"level": "O0", "graphs": True}), [], []),
    "a second such model": (("tagger", {"level": "O0", "graphs": True}, *ONE_MODEL_AN_EPOCH), [], []),
    "the script's own compile": (("tagger", {"level": "O0"}, OWN_COMPILE), [], []),
    "fp16": (("classifier", IN_FP16), [REPLAYS], [REPLAYS]),
    "BatchNorm beside a graph": (("gan", {"level": "O0", "graphs": True, "whole_step": True}), [REPLAYS], [REPLAYS]),
    "a refusal on one rank": (("classifier", GRAPHS, IMPORT, REFUSED_ON_RANK_1), [REPLAYS, O3], [O3]),
    "a refusal on one rank in fp16": (("classifier", IN_FP16, IMPORT, REFUSED_ON_RANK_1), [REPLAYS], []),
    "own DDP": (("classifier", FASTEST | {"ddp": False}, *OWN_DDP), [REPLAYS, COMPILED], [REPLAYS, COMPILED]),
    "own DDP with a refusal": (("classifier", IN_FP16 | {"ddp": False}, *OWN_DDP, REFUSED_ON_RANK_1), [REPLAYS], []),
}


@pytest.fixture(scope="module")
def fast(tmp_path_factory):
    cases = {name: case for name, (case, *_) in CASES.items()}
    return outcomes(tmp_path_factory.mktemp("fast"), cases, prepare=[with_emulated_gpu])


@pytest.mark.parametrize("name", CASES)
def test_two_ranks_train_as_one_process(name, fast):
    case, *expected = CASES[name]
    assert_trains_the_same(fast[name], case[1])
    for rank, events in zip(fast[name][1:], expected, strict=True):
        assert rank["events"].keys() & {REPLAYS, COMPILED, O3} == set(events), rank["notes"]


CLASSIFIER_ON_GPU = [
    ("nn.Linear(16, 4))", "nn.Linear(16, 4)).cuda()"),
    ("TensorDataset(features, labels)", "TensorDataset(features.cuda(), labels.cuda())"),
]
GAN_ON_GPU = [
    ("(45, 6) + 1, torch.randn(45, 4))", "(45, 6).cuda() + 1, torch.randn(45, 4).cuda())"),
    ("nn.Linear(16, 6))", "nn.Linear(16, 6)).cuda()"),
    ("nn.Linear(16, 1))", "nn.Linear(16, 1)).cuda()"),
]
SHARING_A_CARD = ["all of them", "uneven targets in a step", "fp16", "a refusal on one rank", "own DDP"]
OVER_NCCL = {
    "ddp": ("classifier", FASTEST | {"compress_gradients": True}, EVEN_TARGETS, *CLASSIFIER_ON_GPU),
    "fsdp": ("classifier", {"level": "O0", "fsdp": True}, *CLASSIFIER_ON_GPU),
    "fsdp at O3": ("classifier", {"level": "O3", "dtype": "bf16", "fsdp": True}, *CLASSIFIER_ON_GPU),
}


def first_card():
    return os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*SHARING_A_CARD, "SyncBatchNorm", "SyncBatchNorm in bf16"])
def test_two_ranks_that_share_a_card_over_gloo(name, tmp_path):
    if name in CASES:
        case, events = (*CASES[name][0], *CLASSIFIER_ON_GPU), CASES[name][1]
    else:
        case, events = ("gan", {"level": "O2", "dtype": "bf16"} if "bf16" in name else {"level": "O0"}, *GAN_ON_GPU), []
    found = outcomes(tmp_path, {name: case}, CUDA_VISIBLE_DEVICES=first_card(), AUTOHALF_BACKEND="gloo")[name]
    assert_trains_the_same(found, case[1])
    assert found[1]["events"].keys() >= set(events), found[1]["notes"]


@pytest.mark.gpu
@pytest.mark.parametrize("name", OVER_NCCL)
def test_one_rank_over_nccl(name, tmp_path):
    found = outcomes(tmp_path, {name: OVER_NCCL[name]}, count=1, CUDA_VISIBLE_DEVICES=first_card())[name]
    assert_trains_the_same(found, OVER_NCCL[name][1])
    assert (REPLAYS if name == "ddp" else "models sharded") in found[1]["events"], found[1]["notes"]
