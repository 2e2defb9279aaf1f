"""An optimizer that loops over its parameters takes the same steps with `fuse`, in far fewer ops."""

import copy
import io
import random

import pytest
import torch
from torch import nn

import autohalf
import loop_optimizers
from helpers import events, notes

pytestmark = pytest.mark.filterwarnings("ignore:This overload")

STEPS, TRACED = 9, "optimizer loops run as multi-tensor ops"


@pytest.fixture
def traced(monkeypatch):
    """Counts the steps that ran as multi-tensor ops, which here they do however small the gain."""
    monkeypatch.setattr("autohalf.runtime.optim.traced.step._pays", lambda trace: True)
    return lambda: events()[TRACED]


def make_params(device, count=15):
    params = [nn.Parameter(torch.randn([(3, 2), (4,), (2, 5)][at % 3]).to(device)) for at in range(count)]
    params[1].data.zero_()
    params[2].keeps_its_size = True
    return params


def train(kind, wrap, device, between=lambda optimizer, step: optimizer):
    torch.manual_seed(0)
    random.seed(0)
    params = make_params(device)
    optimizer = wrap(kind([{"params": params[:12]}, {"params": params[12:], "decay": 0.0}]))
    torch.optim.lr_scheduler.StepLR(optimizer, 2)  # which wraps `step`
    for step in range(STEPS):
        params = [param for group in optimizer.param_groups for param in group["params"]]
        for at, param in enumerate(params):
            param.grad = None if at == 5 and step % 2 else torch.randn(param.shape).to(device) * (at % 4)
        optimizer.step()
        optimizer.param_groups[0]["lr"] *= 0.9
        optimizer = between(optimizer, step) or optimizer
    tensors = [params, [param.grad for param in params], optimizer.state_dict()["state"]]
    return tensors, (
        optimizer.steps,
        vars(optimizer.defaults["schedule"]),
        [param._version > 0 for param in params[6:9]],
    )


def compare(kind, device, **options):
    autohalf.configure()
    (expected, facts), (found, own_facts) = (train(kind, w, device, **options) for w in (lambda o: o, autohalf.fuse))
    torch.testing.assert_close(found, expected)
    assert own_facts == facts


@pytest.mark.parametrize("kind", loop_optimizers.TRACED)
def test_the_same_steps(kind, device, traced):
    compare(kind, device)
    assert traced() == STEPS - 1 - (kind is loop_optimizers.NoisyNowAndThen) and not notes()


@pytest.mark.parametrize(("kind", "cause"), loop_optimizers.REFUSED.items())
def test_what_two_stand_ins_cannot_show_is_left_alone(kind, cause, device, traced):
    compare(kind, device)
    assert not traced() and cause in notes()


def test_a_late_dependence_on_the_order_is_found_and_told(device, traced):
    autohalf.configure()
    optimizer = autohalf.fuse(loop_optimizers.SlowsDownSomeLate(params := make_params(device)))
    for param in params:
        param.grad = torch.ones_like(param)
    for _ in range(STEPS):
        optimizer.step()
    assert traced() == 6 and "steps 5 to 7 may have been affected" in notes()


def test_portions(device, traced, monkeypatch):
    for name in ("CPU_PORTION", "GPU_PORTION"):
        monkeypatch.setattr(f"autohalf.runtime.optim.traced.program.{name}", 20)
    compare(loop_optimizers.Lamb, device)
    assert traced() == STEPS - 1


def test_loading_new_groups_and_hooks(device, traced):
    calls = []

    def between(optimizer, step):
        if step == 1:
            optimizer.register_step_post_hook(lambda *_: calls.append(step))
        if step == 2:
            torch.save(optimizer.state_dict(), file := io.BytesIO())
            optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=False))
        if step == 4:
            optimizer.add_param_group({"params": make_params(device, 3), "lr": 0.2})
        if step == 6:
            copy.deepcopy(optimizer)

    compare(loop_optimizers.ClippingAdam, device, between=between)
    assert traced() == STEPS - 1 and len(calls) == 2 * (STEPS - 2)


@pytest.mark.parametrize(("count", "is_grouped"), [(6, False), (60, True)])
def test_only_many_launches_are_grouped(count, is_grouped, graph_device):
    autohalf.configure()
    optimizer = autohalf.fuse(loop_optimizers.ClippingAdam(params := make_params(graph_device, count)))
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer.step()
    optimizer.step()
    assert events()[TRACED] == is_grouped


def test_the_steps_own_error_reaches_the_script(device, traced):
    autohalf.configure()
    optimizer = autohalf.fuse(loop_optimizers.ClippingAdam(params := make_params(device)))
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer.step()
    params[0].grad = params[0].grad.to_sparse()
    with pytest.raises(RuntimeError, match="no sparse"):
        optimizer.step()
