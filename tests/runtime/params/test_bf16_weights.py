"""At O3 a script sees what it would see at O2, whatever it does with its weights."""

import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import autohalf
from autohalf.runtime.core.state import runtime
from autohalf.runtime.precision import matmul_ops
from helpers import notes


class Net(nn.Module):
    def __init__(self, middle=lambda self, h: self.inner(h)):
        super().__init__()
        self.first, self.inner, self.norm = nn.Linear(8, 16), nn.Linear(16, 16), nn.LayerNorm(16)
        self.head, self.spare, self.middle = nn.Linear(16, 4), nn.Linear(16, 4), middle

    def forward(self, x):
        return self.head(self.norm(self.middle(self, self.first(x).relu())))

    def __getstate__(self):
        return {**vars(self), "middle": None}


def has_copy(weight):
    return runtime.weight(weight).copy is not None


def loss_of(model, x):
    with autohalf.autocast():
        return model(x).sin().mean()


def train(level, device, between, *, steps=8, middle=None, step=None, kind=torch.optim.AdamW, **recipe):
    autohalf.configure(**{"level": level, "dtype": "bf16", **recipe})
    runtime.log.notes.clear()
    torch.manual_seed(0)
    model, seen = (Net(middle) if middle else Net()).to(device), []
    optimizer = autohalf.fuse(kind(model.parameters(), lr=1e-2))
    for number in range(steps):
        optimizer.zero_grad()
        x = torch.randn(6, 8).to(device)
        seen.append(step(model, x) if step else autohalf.backward(loss_of(model, x)))
        seen.append(autohalf.clip_grad_norm_(model.parameters(), 0.05))
        optimizer.step()
        seen.append(between(model, optimizer, number))
    stored = [name for name, weight in model.named_parameters() if has_copy(weight)]
    return (seen, model.state_dict(), optimizer.state_dict()["state"]), stored


def compare(device, between=lambda *_: None, **options):
    expected, _ = train("O2", device, between, **options)
    found, stored = train("O3", device, between, **options)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-6)
    return stored


ALL = [f"{layer}.{part}" for layer in ("first", "inner", "norm", "head") for part in ("weight", "bias")]


def test_weights_and_gradients_take_16_bits_each(device):
    def look(model, optimizer, number):
        assert (model.head.weight.dtype, model.head.weight.shape) == (torch.float32, (4, 16))

    assert compare(device, look) == ALL
    assert autohalf.report()["events"]["weights stored in 16 bits"] == len(ALL)


def saved_and_loaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def resume(model, optimizer):
    model.load_state_dict({name: 0.5 * value for name, value in saved_and_loaded(model.state_dict()).items()})
    optimizer.load_state_dict(saved_and_loaded(optimizer.state_dict()))


def replace_data(model, optimizer):
    model.head.weight.data = torch.ones_like(model.head.weight)


def point_at(model, optimizer):
    (other := torch.zeros(1, device=model.head.weight.device)).data = model.head.weight
    return other.mul_(0.5).clone()


HABITS = {
    "torch.tensor": lambda model, _: torch.tensor(model.head.weight),
    "as_tensor": lambda model, _: torch.as_tensor(model.head.weight, dtype=torch.float64).detach(),
    "Variable": lambda model, _: torch.autograd.Variable(model.head.weight).clone(),
    "Parameter": lambda model, _: nn.Parameter(model.head.weight).detach().clone(),
    "point at": point_at,
    "write through a state_dict's data": lambda model, _: model.state_dict()["head.weight"].data.mul_(2).clone(),
    "write through a row's data": lambda model, _: model.head.weight[0].data.zero_().clone(),
    "another fused optimizer": lambda model, _: torch.optim.SGD(model.parameters(), lr=5.0, fused=True).step(),
    "save": lambda model, _: saved_and_loaded(model.state_dict()),
    "save whole": lambda model, _: saved_and_loaded(model).state_dict(),
    "pickle": lambda model, _: pickle.loads(pickle.dumps(model.head.weight)),
    "deepcopy": lambda model, _: copy.deepcopy(model).state_dict(),
    "resume": resume,
    "re-initialise": lambda model, _: model.inner.reset_parameters(),
    "write through data": lambda model, _: model.first.weight.data.clamp_(-0.1, 0.1).clone(),
    "replace data": replace_data,
    "move": lambda model, _: model.double().float() and None,
    "flatten": lambda model, _: nn.utils.parameters_to_vector(model.parameters()),
    "evaluate in fp32": lambda model, _: model(torch.ones(2, 8, device=model.head.weight.device)).detach(),
    "look at gradients": lambda model, _: [p.grad.clone() for p in model.parameters() if p.grad is not None],
    "print": lambda model, _: len(repr(model.head.bias)) and None,
    "zero the gradients": lambda model, optimizer: optimizer.zero_grad(set_to_none=False),
    "inference mode": torch.inference_mode()(lambda model, _: model.head.weight.sum()),
}


@pytest.mark.parametrize("habit", HABITS.values(), ids=HABITS)
def test_a_use_outside_the_model_sees_fp32_and_the_copy_follows(graph_device, habit):
    assert (
        compare(graph_device, lambda model, optimizer, number: habit(model, optimizer) if number == 3 else None) == ALL
    )


def test_a_moving_average_reads_the_master_weights(device):
    def average(model, optimizer, number):
        model.average = 0.9 * getattr(model, "average", 0) + 0.1 * model.head.weight.detach()
        return model.average

    assert compare(device, average) == ALL and not notes()


def test_a_state_dict_that_the_script_keeps_goes_on_following_the_weights(device):
    kept = {}

    def keep(model, optimizer, number):
        kept.update(model.state_dict() if number == 2 else {})
        return kept["head.weight"].clone() if number > 2 else None

    assert compare(device, keep) == ALL


def test_an_alias_that_the_script_keeps_may_be_written_to_at_any_step(graph_device):
    def shrink(model, optimizer, number):
        if number == 2:
            model.alias = [model.head.weight.data]
        if number > 4:
            model.alias[0].mul_(0.5)

    assert compare(graph_device, shrink, steps=12, graphs=True) == ALL


def accumulate(model, x):
    for rows in x.chunk(3):
        autohalf.backward(loss_of(model, rows))


def penalise(model, x):
    autohalf.backward(loss_of(model, x) + 0.01 * model.inner.weight.square().sum())


def ask_for_one_gradient(model, x):
    loss = loss_of(model, x)
    found = torch.autograd.grad(loss, model.head.bias, retain_graph=True)
    assert model.head.weight.grad is None
    autohalf.backward(loss)
    return found


def differentiate_twice(model, x):
    (slope,) = autohalf.grad(loss_of(model, x.requires_grad_()), x, create_graph=True)
    autohalf.backward(slope.square().sum())


@pytest.mark.parametrize("step", [accumulate, penalise, ask_for_one_gradient, differentiate_twice])
def test_other_kinds_of_step(device, step):
    assert "first.weight" in compare(device, step=step)


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing(device, reentrant):
    assert compare(device, middle=lambda self, h: checkpoint(self.inner, h, use_reentrant=reentrant)) == ALL


def test_a_weight_that_the_forward_uses_in_fp32_is_never_stored(device):
    stored = compare(device, middle=lambda self, h: self.inner(h) / self.inner.weight.norm())
    assert stored == [name for name in ALL if name != "inner.weight"] and not autohalf.report()["notes"]


@pytest.mark.parametrize(
    ("options", "reason"), [({"dtype": "fp16"}, "needs bf16"), ({"kind": torch.optim.SGD}, "Adam")], ids=str
)
def test_steps_down_as_a_whole(device, options, reason):
    assert compare(device, **options) == [] and reason in notes()


def test_a_tied_table_learns_as_in_fp32(device, monkeypatch):
    monkeypatch.setattr(matmul_ops, "LARGE_TABLE", 100)

    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(20, 16)

        def forward(self, tokens):
            return F.linear(self.table(tokens).tanh(), self.table.weight)

    def final_loss():
        torch.manual_seed(0)
        model, tokens = Tied().to(device), torch.randint(3, (600,), device=device)
        optimizer = autohalf.fuse(torch.optim.Adam(model.parameters(), lr=0.02))
        for _ in range(12):
            with autohalf.autocast():
                loss = F.cross_entropy(model(tokens), tokens + 1)
            optimizer.zero_grad()
            autohalf.backward(loss)
            optimizer.step()
        return loss.item(), has_copy(model.table.weight)

    expected, _ = final_loss()
    autohalf.configure(level="O3", dtype="bf16")
    assert final_loss() == (pytest.approx(expected, rel=0.01), True)


@pytest.mark.parametrize("step", [None, accumulate])
@pytest.mark.parametrize("habit", ["save", "resume", "look at gradients"])
def test_graphs_go_on_after_a_use_outside(step, habit, graph_device):
    def between(model, optimizer, number):
        return HABITS[habit](model, optimizer) if number % 25 == 9 else None

    expected, _ = train("O3", graph_device, between, step=step, steps=40, kernels="autohalf")
    found, stored = train("O3", graph_device, between, step=step, steps=40, kernels="autohalf", graphs=True)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-6)
    events = autohalf.report()["events"]
    assert stored == ALL and events["CUDA graphs captured"] == 1 and events["CUDA graph replays"] >= 33


def test_an_inference_checkpoint_is_half_the_size_and_loads_in_fp32():
    model = nn.Sequential(nn.Embedding(500, 64), nn.LayerNorm(64), nn.Linear(64, 64), nn.Linear(64, 500))
    model[3].weight = model[0].weight
    model.register_buffer("frequencies", torch.rand(4, 4))
    sizes = []
    for state in (model.state_dict(), autohalf.inference_state_dict(model)):
        torch.save(state, file := io.BytesIO())
        sizes.append(file.tell())
    assert sizes[1] < 0.53 * sizes[0] and state["frequencies"].dtype == state["1.weight"].dtype == torch.float32
    expected = model[2].weight.detach().bfloat16().float()
    model.load_state_dict(state)
    assert torch.equal(model[2].weight, expected)
