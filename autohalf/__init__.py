"""What converted scripts call. The runtime loads on first use, so that importing this package does not import torch."""

import importlib
from typing import TYPE_CHECKING, Any

from .runtime.settings import configure

if TYPE_CHECKING:
    from .runtime.activity import report
    from .runtime.gradients import backward, backward_all, grad
    from .runtime.loading import loader
    from .runtime.norms import layer_norm, rms_norm
    from .runtime.optimizers import fuse
    from .runtime.scope import autocast
    from .runtime.zeroing import zero_grad

__version__ = "0.1.0"
__all__ = [
    "autocast",
    "backward",
    "backward_all",
    "configure",
    "fuse",
    "grad",
    "layer_norm",
    "loader",
    "report",
    "rms_norm",
    "zero_grad",
]

_HOMES = {
    "autocast": "scope",
    "backward": "gradients",
    "backward_all": "gradients",
    "fuse": "optimizers",
    "grad": "gradients",
    "layer_norm": "norms",
    "loader": "loading",
    "report": "activity",
    "rms_norm": "norms",
    "zero_grad": "zeroing",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'autohalf' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"autohalf.runtime.{_HOMES[name]}"), name)
    return value
