"""A shortcut gives the very bits that the module's own `forward` gives under the mode."""

import pytest
import torch
from torch import nn

import autohalf
from autohalf.runtime.precision import shortcuts


class WrittenLayerNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.gamma, self.beta, self.eps = nn.Parameter(torch.rand(16)), nn.Parameter(torch.rand(16)), 0.1

    @autohalf.layer_norm(weight="gamma", bias="beta", eps="eps")
    def forward(self, x):
        centred = x - x.mean(-1, keepdim=True)
        return self.gamma * centred / torch.sqrt(centred.pow(2).mean(-1, keepdim=True) + self.eps) + self.beta


class WrittenRMSNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.rand(16))

    @autohalf.rms_norm(weight="scale", eps=0.1)
    def forward(self, x):
        return self.scale * x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 0.1)


LAYERS = {
    "linear": lambda: nn.Linear(16, 16, bias=False),
    "dropout": lambda: nn.Dropout(0.3),
    "layer_norm": lambda: nn.LayerNorm(16, eps=0.1),
    "without_bias": lambda: nn.LayerNorm(16, bias=False),
    "over_two_dimensions": lambda: nn.LayerNorm((3, 16)),
    "written_layer_norm": WrittenLayerNorm,
    "written_rms_norm": WrittenRMSNorm,
}


def result_and_gradients(model, x):
    torch.manual_seed(1)
    model.zero_grad()
    with autohalf.autocast():
        result = model(x)
    autohalf.backward(result.sin().sum())
    return [result, *(weight.grad for weight in model.parameters())]


def surveyed(layer, device):
    model, x = nn.Sequential(nn.Linear(16, 16), layer).to(device), torch.randn(4, 3, 16, device=device)
    x.requires_grad_()
    for _ in range(2):
        result_and_gradients(model, x)
    return model, x


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("kernels", ["torch", "autohalf"])
@pytest.mark.parametrize(("level", "dtype"), [("O1", "bf16"), ("O2", "bf16"), ("O2", "fp16")])
def test_a_shortcut_is_taken_and_changes_nothing(name, kernels, level, dtype, device, monkeypatch):
    autohalf.configure(level=level, dtype=dtype, kernels=kernels, loss_scale=8.0)
    model, x = surveyed(LAYERS[name](), device)
    taken, call = {}, shortcuts.call
    monkeypatch.setattr(shortcuts, "call", lambda *given: taken.setdefault(given[1], call(*given)))
    found = result_and_gradients(model, x)
    assert taken[model[1]] is not None
    monkeypatch.setattr(shortcuts, "call", lambda *given: None)
    torch.testing.assert_close(found, result_and_gradients(model, x), rtol=0, atol=0)


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("change", ["hook", "instance", "class"])
def test_what_the_script_adds_later_still_runs(name, change, device, monkeypatch):
    autohalf.configure(dtype="bf16")
    model, x = surveyed(layer := LAYERS[name](), device)
    if change == "hook":
        layer.register_forward_hook(lambda module, args, result: result * 0)
    else:
        monkeypatch.setattr(layer if change == "instance" else type(layer), "forward", lambda *given: given[-1] * 0)
    assert not result_and_gradients(model, x)[0].any()


def test_a_subclass_of_a_decorated_norm_keeps_its_own_forward(device):
    class Base(WrittenRMSNorm):
        @autohalf.rms_norm(weight="scale", eps=0.1)
        def forward(self, x):
            return WrittenRMSNorm.forward.__wrapped__(self, x)

    class Silenced(Base):
        def forward(self, x):
            return super().forward(x) * 0

    autohalf.configure(dtype="bf16")
    assert not result_and_gradients(*surveyed(Silenced(), device))[0].any()
