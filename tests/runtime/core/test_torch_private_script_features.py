"""What the runtime assumes of the private API behind features that a script may use, such as its own AMP."""

import contextlib

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from autohalf.runtime.core import torch_private
from autohalf.runtime.core.patches import Patcher


def test_the_depth_of_autocast_counts_blocks_that_are_off():
    with torch.autocast("cpu"), torch.autocast("cpu", enabled=False):
        with torch_private.at_autocast_depth(1):
            assert torch_private.autocast_depth() == 1
        assert torch_private.autocast_depth() == 2
    assert torch_private.autocast_depth() == 0


def test_amp_decorators_are_seen():
    class Plain(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x)

    class Decorated(torch.autograd.Function):
        forward = staticmethod(torch.amp.custom_fwd(Plain.forward, device_type="cuda"))

    assert torch_private.has_custom_fwd(Decorated) and not torch_private.has_custom_fwd(Plain)
    forward = torch.no_grad()(torch.autocast("cpu", torch.float16)(nn.Tanh().forward))
    assert [torch_private.autocast_around(forward, kind) for kind in ("cpu", "cuda")] == [torch.float16, None]
    assert torch_private.autocast_around(torch.autocast("cpu", enabled=False)(len), "cpu") is None


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_scripts_compiled_modules_are_seen(mode):
    wrapped = torch.compile(plain := nn.Sequential(), mode=mode)
    (in_place := nn.Tanh()).compile(mode=mode)
    assert [torch_private.before_compiling(module) for module in (wrapped, in_place)] == [plain, in_place]
    assert set(map(torch_private.compiles_to_cuda_graphs, (wrapped, in_place))) == {mode == "reduce-overhead"}


def test_checkpoints_are_intercepted_under_any_name():
    x = torch.ones(1, requires_grad=True)
    with contextlib.ExitStack() as undo:
        torch_private.intercept_checkpoints(Patcher(undo), lambda plain, *args, **options: -plain(*args, **options))
        assert checkpoint(torch.square, x, use_reentrant=False) == -1
    assert checkpoint(torch.square, x, use_reentrant=False) == 1


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_each_rnn_calls_its_op_through_the_interception(kind):
    seen = []
    with contextlib.ExitStack() as undo:
        torch_private.intercept_rnns(Patcher(undo), lambda op, *args: seen.append(args[3:6]) or op(*args), lambda: True)
        kind(2, 2, 3, dropout=0.5)(torch.ones(4, 1, 2))
    assert seen == [(True, 3, 0.5)]


def test_an_autocast_block_that_was_never_left_is_forgotten():
    restore = torch_private.thread_settings()
    torch_private.set_autocast_depth(2)
    assert torch_private.autocast_depth() == 2
    restore()
    assert torch_private.autocast_depth() == 0
