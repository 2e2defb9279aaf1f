"""What the runtime assumes of the private API for multi-tensor ops and fused steps."""

import torch
from torch import nn

from autohalf.runtime.core import torch_private


def test_multi_tensor_ops(device):
    tensors = [torch.tensor([2.0, 4.0], device=device)]
    assert not torch_private.unscale_(tensors, 0.5)
    torch_private.multiply_(copies := torch_private.copies(tensors), 3)
    assert tensors[0].tolist() == [1, 2] and copies[0].tolist() == [3, 6]
    torch_private.copy_(tensors, [copies[0] / 0])
    assert torch_private.unscale_(tensors, 0.5)


def test_a_grad_scalers_unscaling_can_be_wrapped(patcher):
    def unscale(plain, optimizer, factor, found_inf):
        assert factor == 0.25 and not plain()[factor.device]
        return {factor.device: found_inf.fill_(1)}

    torch_private.wrap_unscaling(patcher, unscale)
    weight, scaler = nn.Parameter(torch.ones(1)), torch.amp.GradScaler("cpu", init_scale=4)
    scaler.scale(weight.sum()).backward()
    scaler.step(torch.optim.SGD([weight]))
    scaler.update()
    assert weight == 1 and weight.grad == 1 and torch_private.loss_scale_of(scaler) == 2


def test_sums_and_casts_of_many_tensors(device):
    torch_private.add_(sums := [torch.ones(2, 3, device=device).t()], [torch.ones(3, 2, device=device)])
    (cast,) = torch_private.cast_all(sums, torch.bfloat16)
    assert (cast == 2).all() and (cast.dtype, cast.stride()) == (torch.bfloat16, (1, 3))
    assert torch_private.cast_all([], torch.bfloat16) == torch_private.copies([]) == [] and not torch_private.add_(
        [], []
    )
