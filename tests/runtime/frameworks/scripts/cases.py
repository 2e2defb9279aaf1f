"""Runs each case of a converted script twice in one process: as converted, and as under AUTOHALF=off."""

import json
import os

import torch
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes

from autohalf.runtime.core.state import runtime

os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HOME": os.path.abspath("hub")}
ROWS = [{"x": x, "labels": x[:4].argmax()} for x in torch.randn(32, 16, generator=torch.Generator().manual_seed(0))]
compiled = []


def build():
    return nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 4))


def loss_of(net):
    x = torch.stack([row["x"] for row in ROWS]).to(next(net.parameters()))
    return nn.functional.cross_entropy(net(x), x[:, :4].argmax(1)).item()


def run_all(cases, between=lambda: None):
    recipe, found = runtime.recipe, {}
    real_compile = vars(torch)["compile"]  # a plain call of it would keep the converter from compiling

    def compile_quickly(model, **options):
        """The same wrappers and names as torch's, without the time that tracing and Inductor take."""
        compiled.append(model)
        return real_compile(model, backend="eager")

    torch.compile = compile_quickly
    torch.compiler.set_stance("force_eager")
    for case in cases:
        for side, runtime.recipe in (("converted", recipe), ("original", None)):  # noqa: B020
            for store in (runtime.log.notes, runtime.log.refusals, compiled):
                store.clear()
            between()
            torch.manual_seed(0)
            with _disable_current_modes():
                outcome = case()
            outcome |= {"notes": "\n".join(runtime.log.notes), "compiled": bool(compiled)}
            found.setdefault(case.__name__, {})[side] = outcome
    print("\nRESULT", json.dumps(found, default=str))
