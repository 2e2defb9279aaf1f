"""Passes that copy from the CPU, check a distribution, test a mask or handle dataclasses are replayed all the same."""

import dataclasses
import datetime
import functools
import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Categorical, Independent, Normal
from torch.utils.checkpoint import checkpoint

import autohalf
from helpers import events, notes, with_quick_compiler

pytestmark = pytest.mark.usefixtures("graph_device")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
STEPS, REPLAYS = 12, 7


@pytest.fixture(autouse=True)
def checked_arguments(monkeypatch):
    """torch.compile switches the checks off for the whole process."""
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)


class Net(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.blocks = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(2)))
        self.log_std, self.own_forward = nn.Parameter(torch.zeros(8)), forward
        self.table, self.array, self.number = (
            torch.linspace(0, 1, 8),
            np.linspace(0, 1, 8, dtype="f"),
            torch.tensor(0.5),
        )

    def forward(self, x):
        return self.own_forward(self, x)


def compare(make, loss_of=lambda out: out.sin().mean(), batch_of=lambda x: x, between=None, **recipe):
    results = []
    for graphs in (False, True):
        autohalf.reset()
        autohalf.configure(**{"level": "O0"} | recipe, graphs=graphs)
        torch.manual_seed(0)
        model = (make() if isinstance(make, type) else Net(make)).to(DEVICE)
        optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.05), []
        for step in range(STEPS):
            between and between(model, step)
            with autohalf.autocast():
                out = model(batch_of(torch.randn(4, 8).to(DEVICE)))
            autohalf.backward(loss := loss_of(out))
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.detach())
        results.append((losses, model.state_dict()))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)
    return events()["CUDA graph replays"]


def assigning_a_number(self, x):
    h = self.blocks(x).clone()
    h[torch.arange(2, device=DEVICE)] = self.number
    return h


def writing_to_the_copy(self, x):
    return self.blocks(x) + torch.arange(8.0).to(DEVICE).mul_(2)


def on_gpu(forward):
    return pytest.param(forward, marks=pytest.mark.gpu)


@pytest.mark.parametrize(
    "forward",
    [
        assigning_a_number,
        lambda self, x: self.blocks(x) + torch.empty_like(x).copy_(self.number),
        on_gpu(writing_to_the_copy),
        on_gpu(lambda self, x: self.blocks(x + torch.exp(-torch.arange(8) / 4).to(x.device))),
        on_gpu(lambda self, x: self.blocks(x) * torch.tensor([1.0, 2.0] * 4, device=DEVICE)),
        on_gpu(lambda self, x: self.blocks(x)[:, [1, 0, 0]] + self.blocks(x)[:, torch.tensor([2, 3, 4])]),
        on_gpu(lambda self, x: self.blocks(x) + self.table.expand(4, 8).type_as(x) + torch.ones(8, 4).T.cuda()),
        on_gpu(lambda self, x: self.blocks(x) + torch.from_numpy(self.array * 2).cuda()),
        on_gpu(lambda self, x: self.blocks(x) + torch.empty(4, 8).cuda().normal_()),
        on_gpu(lambda self, x: checkpoint(writing_to_the_copy, self, x, use_reentrant=False).square()),
    ],
)
def test_what_is_made_on_the_cpu_is_copied_once(forward):
    assert (compare(forward), notes()) == (REPLAYS, "")


def adding_a_draw_to_a_constant(self, x):
    scale = torch.tensor([1.0, 2.0] * 4)
    scale[:4] += torch.rand(4)
    return self.blocks(x) * scale.unsqueeze_(0).cuda()


@pytest.mark.gpu
@pytest.mark.parametrize("compile", ["off", "whole"])
@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: self.blocks(x) + torch.randn(8).cuda(),
        lambda self, x: self.blocks(x)[torch.arange(4).unsqueeze(1), torch.randint(8, (4, 3))],
        lambda self, x: self.blocks(x)[torch.randperm(4)] * torch.empty(8).uniform_().exp().to(x),
        adding_a_draw_to_a_constant,
    ],
)
def test_what_is_drawn_on_the_cpu_is_drawn_at_each_replay(forward, compile, monkeypatch):
    with_quick_compiler(monkeypatch)
    assert compare(forward, compile=compile) == REPLAYS


@pytest.mark.gpu
@pytest.mark.parametrize("compile", ["blocks", "whole"])
def test_compiled_code_is_captured_beside_a_copy_from_the_cpu(compile):
    assert (compare(writing_to_the_copy, compile=compile, level="O2", dtype="bf16"), notes()) == (REPLAYS, "")


def test_compiled_blocks_are_captured_beside_a_distribution(monkeypatch):
    with_quick_compiler(monkeypatch)
    replays = compare(lambda self, x: Normal(self.blocks(x), self.log_std.exp(), True).log_prob(x), compile="blocks")
    assert (replays, notes()) == (REPLAYS, "") and events()["graphs compiled"]


class Gain(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.gain = nn.Linear(8, 8), nn.Parameter(torch.ones(8))

    def forward(self, x):
        return self.gain * self.layer(x) + x


class Deep(nn.Sequential):
    def __init__(self):
        super().__init__(*(Gain() for _ in range(10)))


def test_blocks_that_multiply_by_a_weight_share_their_compiled_code(monkeypatch):
    with_quick_compiler(monkeypatch)
    assert (compare(Deep, compile="blocks", level="O2", dtype="bf16"), notes()) == (REPLAYS, "")
    assert 1 <= events()["graphs compiled"] <= 2  # the first block's input needs no gradient


@pytest.mark.parametrize(
    ("forward", "change"),
    [
        (assigning_a_number, lambda model: model.number.numpy().fill(2)),
        pytest.param(
            lambda self, x: self.blocks(x) + self.table.cuda(), lambda m: m.table.data.neg_(), marks=pytest.mark.gpu
        ),
        pytest.param(
            lambda self, x: self.blocks(x) + torch.tensor(self.array).cuda(),
            lambda m: m.array.fill(2),
            marks=pytest.mark.gpu,
        ),
    ],
)
def test_a_change_on_the_cpu_reaches_the_gpu(forward, change):
    assert 0 < compare(forward, between=lambda model, step: step == 7 and change(model)) < REPLAYS


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (lambda self, x: self.blocks(x) + torch.randn(8)[0], "random numbers on the CPU"),
        (lambda self, x: self.blocks(x) * max(torch.rand(8).tolist()), "random numbers on the CPU"),
        (lambda self, x: self.blocks(x) * float(np.asarray(torch.rand(8)).max()), "random numbers on the CPU"),
        (lambda self, x: self.blocks(x) * (2 if torch.rand(1) < 0.5 else 1), "random numbers on the CPU"),
        (lambda self, x: self.blocks(x)[:, torch.rand(8) < 0.9], "random numbers on the CPU"),
        (lambda self, x: self.blocks(x) + torch.ones(8, requires_grad=True).cuda(), "copies between"),
        (lambda self, x: self.blocks(x) + torch.ones(1 << 22).cuda().mean(), "large tensors"),
    ],
)
def test_other_copies_rule_graphs_out(forward, reason):
    compare(forward)
    assert reason in notes()


@pytest.mark.parametrize("level", ["O0", "O2"])
@pytest.mark.parametrize(
    ("forward", "loss_of"),
    [
        (lambda self, x: Normal(self.blocks(x), self.log_std.exp()), lambda d: -d.log_prob(d.sample() + 1).mean()),
        (lambda self, x: Independent(Normal(self.blocks(x), 1.0), 1), lambda d: d.rsample().square().mean()),
        (lambda self, x: (Categorical(logits=self.blocks(x)), x), lambda pair: -pair[0].entropy().mean()),
    ],
)
def test_distributions_are_returned(forward, loss_of, level):
    assert (compare(forward, loss_of, level=level, dtype="bf16"), notes()) == (REPLAYS, "")


def with_a_fallback(self, x):
    h = self.blocks(F.dropout(x, 0.1))
    self.log_std.data.add_(0.01)
    try:
        return Normal(h, x[0, 0]).log_prob(x)
    except ValueError:
        return h * self.log_std


def test_a_failed_check_runs_the_call_again_in_the_ordinary_way():
    steps = itertools.count()
    replays = compare(with_a_fallback, batch_of=lambda x: (x.abs() + 1) * (-1 if next(steps) % STEPS == 9 else 1))
    assert (replays, notes()) == (REPLAYS - 1, "")


@functools.lru_cache
def halves(shape):
    return shape[0], 2, shape[1] // 2


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: self.blocks(x).view(halves(x.shape)),
        lambda self, x, interface=datetime.datetime_CAPI: self.blocks(x),
    ],
)
def test_shapes_and_capsules_hold_no_state(forward):
    assert (compare(forward), notes()) == (REPLAYS, "")


class Translator(nn.Transformer):
    def __init__(self):
        super().__init__(4, 2, 1, 1, 8, dropout=0.0, batch_first=True)

    def forward(self, x):
        x = x.view(4, 2, 4)
        return super().forward(x, x.flip(0), tgt_mask=self.generate_square_subsequent_mask(2, x.device))


def test_a_transformer_with_a_causal_mask_is_replayed():
    assert (compare(Translator), notes()) == (REPLAYS, "")


@dataclasses.dataclass
class Batch:
    x: torch.Tensor
    factor: float = 2.0

    def scaled(self):
        return self.x * self.factor


@dataclasses.dataclass(frozen=True)
class Output:
    hidden: torch.Tensor
    extras: dict


def test_dataclasses_go_in_and_come_out():
    def forward(self, batch):
        return Output(hidden := self.blocks(batch.scaled()), {"penalty": hidden.abs().mean()})

    replays = compare(forward, lambda out: out.hidden.sin().mean() + out.extras["penalty"], Batch)
    assert (replays, notes()) == (REPLAYS, "")


def test_a_method_of_the_batch_may_be_replaced(monkeypatch):
    def between(model, step):
        if step in (0, 7):
            monkeypatch.setattr(Batch, "scaled", lambda batch: batch.x * (step + 1))

    assert 0 < compare(lambda self, batch: self.blocks(batch.scaled()), batch_of=Batch, between=between) < REPLAYS


def filling_the_batch(self, batch):
    batch.hidden = self.blocks(batch.x)
    return batch


def returning_a_lasting_object(self, batch):
    return self.blocks(batch.x), vars(self).setdefault("state", Batch(self.log_std))


@pytest.mark.parametrize(
    ("forward", "loss_of", "reason"),
    [
        (filling_the_batch, lambda batch: batch.hidden.sum(), "changes a list, a dict or a dataclass"),
        (lambda self, batch: (self.blocks(batch.x), batch), lambda out: out[0].sum(), "was there before the call"),
        (returning_a_lasting_object, lambda out: out[0].sum(), "was there before the call"),
    ],
)
def test_a_dataclass_whose_identity_counts_is_not_copied(forward, loss_of, reason):
    assert compare(forward, loss_of, Batch) == 0 and reason in notes()


def test_an_input_that_is_only_detached_is_not_differentiated_again():
    def target_of(x):
        (target := x.clone().requires_grad_().exp()).sum().backward()
        return x, target

    assert compare(lambda self, pair: self.blocks(pair[0]) - pair[1].detach(), batch_of=target_of) == REPLAYS


class Recurrent(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = layers

    def forward(self, x):
        return self.layers(x.view(2, -1, 8))


RECURRENT_LAYERS = [
    functools.partial(nn.LSTM, 8, 6, 3, bidirectional=True, batch_first=True),
    functools.partial(nn.LSTM, 8, 6, 2, proj_size=4),
    functools.partial(nn.GRU, 8, 6, 2),
    functools.partial(nn.RNN, 8, 6, 2, nonlinearity="relu"),
]


@pytest.mark.parametrize("layers", RECURRENT_LAYERS)
def test_an_rnn_with_dropout_between_its_layers(layers, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # the emulation cannot replay its LSTM

    def loss_of(out):
        return sum(part.sin().mean() for part in torch.utils._pytree.tree_leaves(out))

    class Chosen(Recurrent):
        def __init__(self):
            super().__init__(layers(dropout=1e-9))  # so that the results do not depend on the draws

    assert compare(Chosen, loss_of) == REPLAYS


def test_an_rnn_with_dropout_and_without_biases_gets_no_graph():
    class Chosen(Recurrent):
        def __init__(self):
            super().__init__(nn.GRU(8, 6, 2, bias=False, dropout=1e-9))

    assert not compare(Chosen, lambda out: out[0].sin().mean()) and "no biases" in notes()


def test_an_rnns_masks_are_drawn_anew_at_each_replay_and_follow_the_seed():
    autohalf.configure(level="O0", graphs=True)
    model, x, results = Recurrent(nn.GRU(8, 6, 2, dropout=0.5)).to(DEVICE), torch.randn(4, 8).to(DEVICE), []
    for seed in [*range(8), 6]:
        torch.manual_seed(seed)
        with autohalf.autocast():
            results.append(model(x)[0])
        autohalf.backward(results[-1].sum())
    assert events()["CUDA graph replays"] == 4
    assert torch.equal(results[6], results[8]) and not torch.equal(results[6], results[7])
    torch.jit.script(model.layers)


@pytest.mark.parametrize("returned", [lambda x: x[1:].unsqueeze(1), torch.Tensor.contiguous])
def test_a_slice_is_given_and_a_view_or_a_copy_of_it_returned(returned):
    given = []

    def batch_of(x):
        given.append(torch.stack([x, -x], -1)[..., 1])
        return given[-1]

    def loss_of(out):
        loss = out[0].sin().mean() + out[1].mean()
        return loss + out[0].sum() * (out[1].untyped_storage().data_ptr() == given[-1].untyped_storage().data_ptr())

    assert compare(lambda self, x: (self.blocks(x.cos()), returned(x)), loss_of, batch_of) == REPLAYS
