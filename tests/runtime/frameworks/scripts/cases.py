"""Runs each case of a converted script several times in one process: as converted, and as under AUTOHALF=off."""

import json
import os
import traceback

import torch
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes

import autohalf
from autohalf.runtime.core.state import runtime

os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HOME": os.path.abspath("hub")}
ROWS = [{"x": x, "labels": x[:4].argmax()} for x in torch.randn(32, 16, generator=torch.Generator().manual_seed(0))]
FASTEST = {"level": "O3", "graphs": True}
# Without a loss scale, no gradient of such a loss survives fp16. Adam takes the same steps for any factor.
TINY, ADAM = 1e-7, {"lr": 0.01, "eps": 1e-16}
_cases = []


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(16), nn.Linear(16, 16)

    def forward(self, x):
        return x + nn.functional.gelu(self.linear(self.norm(x)))


def build():
    return nn.Sequential(Block(), Block(), nn.Linear(16, 4))


def loss_of(net):
    """In fp32, on a copy of the weights."""
    (plain := build()).load_state_dict(net.state_dict())
    x = torch.stack([row["x"] for row in ROWS])
    return nn.functional.cross_entropy(plain(x), x[:, :4].argmax(1)).item()


def case(*, resumes=False, **settings):
    """`settings` join the script's recipe. A case that `resumes` is given a folder to write, and one to start from."""

    def register(function):
        _cases.append((function, resumes, settings))
        return function

    return register


def _run(function, settings, *folders):
    autohalf.reset()
    if settings is not None:
        autohalf.configure(**settings)
        runtime.log.counts_ops = True
    torch.manual_seed(0)
    try:
        with _disable_current_modes():
            outcome = function(*folders)
    except Exception:
        return {"error": traceback.format_exc()}
    report = autohalf.report()
    refusals = [refusal["message"] for refusal in report["refusals"]]
    return outcome | report | {"notes": "\n".join(report["notes"]), "refusals": refusals}


def run_all(between=lambda: None):
    recipe, found = runtime.recipe.changes(), {}
    for function, resumes, settings in _cases:
        name, converted = function.__name__, recipe | settings
        if name not in os.environ.get("ONLY_CASES", name).split():
            continue
        runs = {"original": (None,), "converted": (converted,)}
        if resumes:
            runs = {
                "original": (None, f"{name}/original", None),
                "converted": (converted, f"{name}/converted", None),
                "converted resumes original": (converted, f"{name}/third", f"{name}/original"),
                "original resumes converted": (None, f"{name}/fourth", f"{name}/converted"),
            }
        for side, arguments in runs.items():
            between()
            found.setdefault(name, {})[side] = _run(function, *arguments)
    print("\nRESULT", json.dumps(found, default=str))
