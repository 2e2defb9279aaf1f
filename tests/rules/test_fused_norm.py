from pathlib import Path

import pytest

from helpers import convert, figures, run, write

SCRIPT = """
import json, torch
from torch import nn

class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.gamma, self.beta, self.eps = nn.Parameter(torch.rand(6) + 0.5), nn.Parameter(torch.randn(6)), 0.1

    def forward(self, x):
        {body}

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(6, 6), Norm())
with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
    loss = model(torch.randn(6, 6, 6)).sin().sum()
loss.backward()
fused = any(event.name.endswith(("layer_norm", "rms_norm")) for event in profile.events())
print(json.dumps({{"loss": loss.item(), "grad": model[0].weight.grad.norm().item(), "keys": list(model.state_dict()), "fused": fused}}))
"""
EXACT = [
    "u = x.mean(-1, keepdim=True); s = (x - u).pow(2).mean(-1, keepdim=True); return self.gamma * ((x - u) / torch.sqrt(s + self.eps)) + self.beta",
    "return self.beta + (x - x.mean(dim=-1, keepdim=True)) * self.gamma * (x.var(-1, unbiased=False, keepdim=True) + 1e-2).rsqrt()",
    "v, m = torch.var_mean(x, dim=-1, correction=0, keepdim=True); return (x - m) / (self.eps + v) ** 0.5 * self.gamma",
    "d = x - torch.mean(x, -1, True); return d / (torch.mean(d * d, -1, True) + self.eps).sqrt()",
    "t = x.dtype; x = x.to(torch.float32); x = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps); return self.gamma * x.to(t)",
]
LOOKALIKES = [
    "return self.gamma * (x - x.mean(-1, keepdim=True)) / (x.std(-1, keepdim=True) + self.eps) + self.beta",
    "return (x - x.mean(-1, keepdim=True)) / (x.var(-1, keepdim=True) + self.eps).sqrt()",
    "return (x - x.mean(-1, keepdim=True)) / (x.var(-1, unbiased=False, keepdim=True).sqrt() + self.eps)",
    "u = x.mean(1, keepdim=True); return (x - u) / ((x - u).pow(2).mean(1, keepdim=True) + self.eps).sqrt()",
    "return (1 + self.gamma) * x * (x.pow(2).mean(-1, keepdim=True) + self.eps).rsqrt()",
    "u = x.mean(-1, keepdim=True).detach(); return (x - u) / ((x - u).pow(2).mean(-1, keepdim=True) + self.eps).sqrt()",
    "return (x - x.mean(-1, keepdim=True)) / (x.pow(2).mean(-1, keepdim=True) + self.eps).sqrt()",
    "return self.gamma * (x * (x.pow(2).mean(-1, keepdim=True) + self.eps).rsqrt() + self.beta)",
]


@pytest.mark.parametrize("body", EXACT)
def test_exact_norms_are_fused_and_compute_the_same(body, project):
    write({"train.py": SCRIPT.format(body=body)})
    expected = figures(run())
    convert(level="O0")
    found = figures(run())
    assert found["fused"] and found["keys"] == expected["keys"]
    assert (found["loss"], found["grad"]) == pytest.approx((expected["loss"], expected["grad"]), rel=1e-5)


@pytest.mark.parametrize("body", LOOKALIKES)
def test_lookalikes_are_left_alone_with_a_note(body, project):
    write({"train.py": SCRIPT.format(body=body)})
    (note,) = [note for note in convert(level="O0").notes if note.rule == "fused-norm"]
    assert not note.applied and "autohalf" not in Path("train.py").read_text()


def test_a_forward_that_is_edited_after_conversion_wins(project):
    write({"train.py": SCRIPT.format(body=EXACT[0])})
    convert(level="O0")
    Path("train.py").write_text(Path("train.py").read_text().replace("(s + self.eps)", "(s) * 2"))
    outcome = run()
    assert figures(outcome)["loss"] == figures(run(AUTOHALF="off"))["loss"] and "no fused norm" in outcome.stderr
