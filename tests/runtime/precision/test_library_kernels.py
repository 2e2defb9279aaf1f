"""Other libraries' kernels get 16 bits, and can be captured. A Function of the script's own gets fp32."""

import pytest
import torch
from torch import nn

import autohalf
from helpers import events


def model_with_a_function_from(package, seen):
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, slopes):
            seen.update(x=x.dtype, slopes=slopes.dtype)
            ctx.save_for_backward(slopes)
            return x * slopes.to(x.dtype)

        @staticmethod
        def backward(ctx, gradient):
            return gradient * ctx.saved_tensors[0].to(gradient.dtype), None

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.last = nn.Linear(16, 16), nn.Linear(16, 4)
            self.register_buffer("slopes", torch.linspace(0.5, 1, 16))

        def forward(self, x):
            h = self.first(x)
            return self.last(Scale.apply(h.softmax(-1) if "flash" in package else h, self.slopes))

    Scale.__module__ = package
    return Net()


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize(
    ("package", "is_kernel"),
    [("liger_kernel.ops.swiglu", True), ("flash_attn.flash_attn_interface", True), ("my_layers", False)],
)
def test_a_function_gets_the_dtypes_that_it_is_meant_for(package, is_kernel, dtype, graph_device):
    autohalf.configure(level="O1", dtype=dtype, graphs=True)
    model = model_with_a_function_from(package, seen := {}).to(graph_device)
    for _ in range(8):
        x = torch.randn(8, 4, 16, device=graph_device)
        expected = torch.autograd.grad(model(x).square().mean(), model.first.weight)[0]
        model.zero_grad()
        seen.clear()
        with autohalf.autocast():
            result = model(x)
        autohalf.backward(result.square().mean())
        assert (model.first.weight.grad - expected).norm() < 0.03 * expected.norm()
    low = {"bf16": torch.bfloat16, "fp16": torch.float16}[dtype]
    assert seen == {"x": low if is_kernel else torch.float32, "slopes": torch.float32}
    assert bool(events()["CUDA graphs captured"]) == is_kernel
