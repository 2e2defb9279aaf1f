"""Audits come often enough, leave no trace, find what is wrong and pass what is right."""

import gc
import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import autohalf
from autohalf.runtime.audit.schedule import Schedule
from autohalf.runtime.core.thread_state import thread
from autohalf.runtime.python_state.snapshot import Snapshot
from autohalf.runtime.python_state.watcher import Watcher
from helpers import ProductCounter, events, in_place_of_inductor, notes, with_quick_compiler


@pytest.fixture(autouse=True)
def quick_compiler(monkeypatch):
    with_quick_compiler(monkeypatch)
    yield
    torch.compiler.reset()


def calls_with_audits(calls, audit=Schedule.passed):
    schedule, found = Schedule(), []
    for call in range(calls):
        if schedule.is_due(call):
            found.append(call)
            audit(schedule, call)
    return found


@pytest.mark.parametrize("audit", [Schedule.passed, Schedule.was_impossible])
def test_audits_start_early_and_are_never_more_than_a_thousand_calls_apart(audit):
    autohalf.configure()
    found = calls_with_audits(20_000, audit)
    assert found[0] <= 1 and max(b - a for a, b in itertools.pairwise([*found, 20_000])) <= 1000
    assert len(found) <= (30 if audit is Schedule.passed else 90)


@pytest.mark.parametrize("roles", [2, 3, 4])
def test_the_early_audits_reach_each_role_of_a_model_that_is_called_several_times_in_an_update(roles):
    autohalf.configure()
    assert {call % roles for call in calls_with_audits(1000)} == set(range(roles))


def test_no_audit_is_due_when_they_are_switched_off():
    autohalf.configure(audit=False)
    assert not calls_with_audits(3000)


def test_the_affected_steps_start_after_the_last_audit_that_passed():
    (schedule := Schedule()).passed(32)
    assert schedule.affected(128) == (33, 128)


class Noisy(nn.Module):
    def __init__(self, middle=lambda h: h):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.GELU(), nn.Dropout(0.2))
        self.head, self.middle = nn.Linear(32, 4), middle

    def forward(self, x):
        return self.head(self.middle(self.body(x)))


def train(device, make=Noisy, steps=12, **recipe):
    """With accumulation and shuffling. Returns all that an audit could have disturbed."""
    autohalf.reset()
    autohalf.configure(**{"level": "O2", "dtype": "bf16", "kernels": "autohalf", **recipe})
    torch.manual_seed(0)
    random.seed(0)
    model, kept = make().to(device), []
    optimizer = autohalf.fuse(torch.optim.AdamW(model.parameters(), lr=1e-2))
    loader = DataLoader(TensorDataset(torch.randn(64, 8), torch.arange(64)), batch_size=16, shuffle=True)
    for step, (x, indices) in zip(range(steps), itertools.chain.from_iterable(itertools.repeat(loader)), strict=False):
        with autohalf.autocast():
            loss = F.cross_entropy(model(x.to(device)), indices.to(device) % 4)
        autohalf.backward(loss)
        kept.append((indices, loss.detach()))
        if step % 3 == 2:
            kept.append([weight.grad.clone() for weight in model.parameters()] if step % 2 else [])
            optimizer.step()
            optimizer.zero_grad()
    return kept, model.state_dict(), torch.rand(2), torch.rand(2, device=device), random.random()


def assert_identical(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("recipe", "audits", "event"),
    [
        ({"level": "O1"}, 2, "audits"),
        ({"dtype": "fp16"}, 2, "audits"),
        ({"level": "O3", "graphs": True}, 4, "CUDA graph replays"),
        ({"dtype": "fp16", "graphs": True}, 4, "CUDA graph replays"),
        ({"compile": "whole"}, 4, "graphs compiled"),
    ],
    ids=str,
)
def test_a_run_is_bit_identical_without_audits(recipe, audits, event, graph_device):
    expected = train(graph_device, audit=False, **recipe)
    assert not events()["audits"]
    assert_identical(train(graph_device, **recipe), expected)
    assert events()["audits"] == audits and events()[event] and not notes()


def test_draws_on_the_host_are_the_same_without_audits(device):
    def jittered():
        return Noisy(lambda h: h * (1 + 0.1 * random.random()) + 0.1 * torch.rand(()))

    expected = train(device, jittered, audit=False)
    assert_identical(train(device, jittered), expected)
    assert events()["audits"] == 2 and not notes()


@pytest.mark.parametrize(
    ("recipe", "event"),
    [({}, None), ({"graphs": True}, "CUDA graph replays"), ({"compile": "whole"}, "graphs compiled")],
    ids=str,
)
def test_an_audit_that_runs_out_of_memory_leaves_the_script_running(recipe, event, graph_device, monkeypatch):
    expected = train(graph_device, audit=False, **recipe)
    fast_calls, run = events()[event], Watcher.run

    def short_of_memory(watcher, call):
        """When the extra pass has counted its batch and drawn its mask. A capture needs one that succeeds."""
        result = run(watcher, call)
        if not recipe.get("graphs") or events()["CUDA graph replays"]:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return result

    monkeypatch.setattr(Watcher, "run", short_of_memory)
    assert_identical(train(graph_device, **recipe), expected)
    assert events()[event] == fast_calls and (fast_calls or not event)
    assert "too little free GPU memory" in notes() and not autohalf.report()["audit"]


class Offset(nn.Module):
    """Adding and removing a large number leaves nothing of a value in 16 bits, and most of it in fp32."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(32, 32)
        self.register_buffer("offset", torch.zeros(()))

    def forward(self, h):
        h = self.layer(h)
        return h.add_(self.offset).sub_(self.offset)


class Fragile(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.shifted, self.head = nn.Linear(8, 32), Offset(), nn.Linear(32, 4)

    def forward(self, x):
        return self.head(self.shifted(self.first(x).tanh()))


@pytest.mark.parametrize("graphs", [False, True])
def test_only_the_module_at_fault_moves_to_fp32_with_one_warning(graphs, graph_device, capsys):
    autohalf.configure(level="O2", dtype="bf16", graphs=graphs)
    model, errors = Fragile().to(graph_device), []
    for step in range(42):
        model.shifted.offset.fill_(300 if step >= 20 else 0)
        x = torch.randn(64, 8, device=graph_device)
        with autohalf.autocast():
            result = model(x)
        autohalf.backward(result.square().mean())
        errors.append(float((result.detach() - model(x).detach()).norm() / result.detach().norm()))
    assert max(errors[:20]) < 0.02 and min(errors[20:30]) > 0.2 and max(errors[30:]) < 0.02
    (finding,) = autohalf.report()["audit"]
    assert (finding["path"], finding["region"], finding["affected_steps"]) == ("mixed_precision", "Offset", [9, 30])
    assert (finding["file"], finding["line"]) == (__file__, Offset.forward.__code__.co_firstlineno)
    (warning,) = capsys.readouterr().err.splitlines()
    assert "warning" in warning and "Offset" in warning and "steps 9 to 30" in warning
    assert events()["CUDA graphs captured"] == 2 * graphs
    with ProductCounter() as products, torch.no_grad(), autohalf.autocast():
        model(x)
    assert products.counts == {torch.bfloat16: 3}


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        first, second = ([nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width)] for _ in range(2))
        self.layers = nn.Sequential(*first, nn.ReLU(), *second)

    def forward(self, x):
        return F.relu(x + self.layers(x))


def resnet():
    blocks = [Residual(8) for _ in range(8)]
    model = nn.Sequential(nn.Conv2d(3, 8, 3), *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 10))
    return model, lambda: torch.randn(4, 3, 6, 6)


def transformer():
    layers = [nn.TransformerEncoderLayer(32, 4, 64, batch_first=True) for _ in range(3)]
    model = nn.Sequential(nn.Embedding(50, 32), *layers, nn.Flatten(), nn.Linear(6 * 32, 10))
    return model, lambda: torch.randint(50, (4, 6))


@pytest.mark.parametrize("make", [resnet, transformer])
@pytest.mark.parametrize(("level", "dtype"), [("O1", "fp16"), ("O3", "bf16")])
def test_a_sound_untrained_model_raises_no_alarm(make, level, dtype, graph_device):
    autohalf.configure(level=level, dtype=dtype, graphs=True)
    model, batch = make()
    optimizer = autohalf.fuse(torch.optim.AdamW(model.to(graph_device).parameters()))
    for _ in range(9):
        with autohalf.autocast():
            loss = F.cross_entropy(model(batch().to(graph_device)), torch.arange(4, device=graph_device))
        autohalf.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
    assert not autohalf.report()["audit"]
    assert events()["audits"] == 4 and events()["CUDA graph replays"]


def use_faulty_backend(monkeypatch, spoil):
    """`spoil` is given each result of the traced graph, and the number of the script's calls that it has served."""
    served = []

    def backend(graph, inputs):
        def run(*arguments):
            served.extend([] if thread.in_trial_run else [None])
            return [spoil(result, len(served)) for result in graph(*arguments)]

        return run

    in_place_of_inductor(monkeypatch, backend)
    return served


def without_dropout():
    model = Noisy()
    model.body[3].p = 0.0
    return model


def assert_stride(result, calls):
    raise AssertionError("expected size 16==16, stride 4==1 at dim=0")


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda result, calls: 1.5 * result, "% off"),
        (lambda result, calls: result * torch.nan, "not finite"),
        (lambda result, calls: 2 * result - result.detach(), "the gradient of Noisy."),
        (assert_stride, "expected size 16==16"),
    ],
    ids=["results", "nan", "gradients", "raises"],
)
def test_wrong_compiled_code_never_serves_the_script(spoil, cause, device, monkeypatch):
    expected = train(device, without_dropout)
    served = use_faulty_backend(monkeypatch, spoil)
    assert_identical(train(device, without_dropout, compile="whole"), expected)
    assert events()["graphs compiled"] == 1 and not served
    (note,) = autohalf.report()["notes"]
    assert "no torch.compile for Noisy" in note and cause in note


def test_compiled_code_that_goes_wrong_later_is_caught_by_the_next_audit(device, monkeypatch):
    served = use_faulty_backend(monkeypatch, lambda result, calls: result if calls < 10 else 1.5 * result)
    train(device, without_dropout, 40, compile="whole")
    (finding,) = autohalf.report()["audit"]
    assert (finding["path"], finding["affected_steps"]) == ("compile", [9, 30])
    assert 10 < len(served) < 29


@pytest.mark.parametrize("audit", [True, False])
def test_compiled_code_that_raises_later_falls_back_within_that_step(audit, device, monkeypatch):
    def plain():
        return nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 4))

    expected = train(device, plain, level="O0")
    served = use_faulty_backend(monkeypatch, lambda result, calls: result if calls < 3 else assert_stride(result, 0))
    torch.testing.assert_close(train(device, plain, level="O0", compile="whole", audit=audit), expected)
    assert len(served) == 3 and "no torch.compile for Sequential: expected size 16==16" in notes()


@pytest.mark.parametrize("as_one", [False, True], ids=["model", "whole_step"])
@pytest.mark.parametrize(("level", "expected"), [(30.0, "Sequential.2"), (0.0, None)])
def test_results_that_are_too_coarse_for_their_loss_move_to_fp32(level, expected, as_one, device):
    def compute_loss(model, x, y):
        with autohalf.autocast():
            return nn.functional.mse_loss(model(x), y)

    autohalf.configure(dtype="bf16")
    model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1)).to(device)
    nn.init.constant_(model[2].bias, level)
    for _ in range(8):
        x = torch.randn(512, 8, device=device)
        y = model(x).detach() + 0.025 * torch.randn(512, 1, device=device)
        autohalf.backward(loss := (autohalf.whole_step(compute_loss) if as_one else compute_loss)(model, x, y))
    assert [finding["region"] for finding in autohalf.report()["audit"]] == [expected] * bool(expected)
    assert loss.item() == pytest.approx(0.025**2, rel=0.25)


def test_an_audit_holds_nothing_once_it_is_over(graph_device):
    """Without waiting for a collection. A second name for a list of losses would end its deferred reads."""
    gc.collect()
    gc.disable()
    try:
        train(graph_device, graphs=True)
        assert events()["audits"] and not [item for item in gc.get_objects() if type(item) in (Watcher, Snapshot)]
    finally:
        gc.enable()
