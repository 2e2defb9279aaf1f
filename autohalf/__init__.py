"""What converted scripts call. The runtime loads on first use, so that importing this package does not import torch."""

import importlib
from typing import TYPE_CHECKING, Any

from .runtime.settings import configure

if TYPE_CHECKING:
    from .runtime.activity import report
    from .runtime.attention import queries
    from .runtime.checkpoints import inference_state_dict
    from .runtime.clipping import clip_grad_norm_
    from .runtime.frameworks import framework
    from .runtime.gradients import backward, backward_all, grad
    from .runtime.loading import loader
    from .runtime.norms import layer_norm, rms_norm
    from .runtime.optimizers import fuse
    from .runtime.ranks import after_rank_0, on_rank_0
    from .runtime.scope import autocast
    from .runtime.sharding import sharded
    from .runtime.uploads import overlapped
    from .runtime.waits import later, settled
    from .runtime.whole_step import whole_step
    from .runtime.zeroing import zero_grad

__version__ = "0.1.0"
__all__ = [
    "after_rank_0",
    "autocast",
    "backward",
    "backward_all",
    "clip_grad_norm_",
    "configure",
    "framework",
    "fuse",
    "grad",
    "inference_state_dict",
    "later",
    "layer_norm",
    "loader",
    "on_rank_0",
    "overlapped",
    "queries",
    "report",
    "rms_norm",
    "settled",
    "sharded",
    "whole_step",
    "zero_grad",
]

_HOMES = {
    "after_rank_0": "ranks",
    "autocast": "scope",
    "backward": "gradients",
    "backward_all": "gradients",
    "clip_grad_norm_": "clipping",
    "framework": "frameworks",
    "fuse": "optimizers",
    "grad": "gradients",
    "inference_state_dict": "checkpoints",
    "later": "waits",
    "layer_norm": "norms",
    "loader": "loading",
    "on_rank_0": "ranks",
    "overlapped": "uploads",
    "queries": "attention",
    "report": "activity",
    "rms_norm": "norms",
    "settled": "waits",
    "sharded": "sharding",
    "whole_step": "whole_step",
    "zero_grad": "zeroing",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'autohalf' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"autohalf.runtime.{_HOMES[name]}"), name)
    return value
