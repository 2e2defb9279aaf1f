"""A model whose weights are 16-bit by the script's choice is compiled with the original's roundings."""

import pytest
import torch
from torch import nn

import autohalf
from helpers import events


class Adapted(nn.Module):
    """As a LoRA layer in a residual block."""

    def __init__(self):
        super().__init__()
        self.base = nn.Parameter(torch.randn(512, dtype=torch.bfloat16), requires_grad=False)
        self.adapter = nn.Parameter(torch.full((512,), 1e-5))

    def forward(self, x):
        return x + (self.base + self.adapter).to(x.dtype)


def test_an_update_too_small_for_16_bits_decides_no_tie(device):
    if device == "cpu" and torch.__version__ < "2.13":
        pytest.skip("this torch's generated C++ drops the roundings all the same")
    autohalf.configure(compile="whole")
    torch.manual_seed(0)
    model, x = Adapted().to(device), torch.randn(4, 512, dtype=torch.bfloat16).to(device)
    for _ in range(5):
        with autohalf.autocast():
            found = model(x)
        autohalf.backward(found.sum())
    assert events()["graphs compiled"] and torch.equal(found, model(x))
    torch.compiler.reset()
