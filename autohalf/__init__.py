"""What converted scripts call. The runtime loads on first use, so that importing this package does not import torch."""

import importlib
from typing import TYPE_CHECKING, Any

from . import old_paths
from .runtime.core.settings import configure

if TYPE_CHECKING:
    from .runtime.core.activity import report
    from .runtime.core.ranks import after_rank_0, on_rank_0
    from .runtime.data.async_item import async_item, later, settled, sync_items
    from .runtime.data.h2d_prefetch import overlapped
    from .runtime.data.h2d_prefetch import overlapped as async_copy
    from .runtime.data.loading import loader
    from .runtime.distributed.sharding import sharded
    from .runtime.entry.scope import autocast
    from .runtime.entry.whole_step import whole_step
    from .runtime.frameworks import framework
    from .runtime.fused_ops.attention import queries
    from .runtime.fused_ops.attention import queries as attention_query
    from .runtime.fused_ops.norms import layer_norm, rms_norm
    from .runtime.optim.clipping import clip_grad_norm_
    from .runtime.optim.optimizers import fuse
    from .runtime.optim.zeroing import zero_grad
    from .runtime.params.inference_checkpoint import inference_state_dict
    from .runtime.scaling.scaled_backward import backward, backward_all, grad

old_paths.install()

__version__ = "0.1.0"
__all__ = [
    "after_rank_0",
    "async_copy",
    "async_item",
    "attention_query",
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
    "sync_items",
    "whole_step",
    "zero_grad",
]

_HOMES = {
    "after_rank_0": "core.ranks",
    "async_item": "data.async_item",
    "autocast": "entry.scope",
    "backward": "scaling.scaled_backward",
    "backward_all": "scaling.scaled_backward",
    "clip_grad_norm_": "optim.clipping",
    "framework": "frameworks",
    "fuse": "optim.optimizers",
    "grad": "scaling.scaled_backward",
    "inference_state_dict": "params.inference_checkpoint",
    "later": "data.async_item",
    "layer_norm": "fused_ops.norms",
    "loader": "data.loading",
    "on_rank_0": "core.ranks",
    "overlapped": "data.h2d_prefetch",
    "queries": "fused_ops.attention",
    "report": "core.activity",
    "rms_norm": "fused_ops.norms",
    "settled": "data.async_item",
    "sharded": "distributed.sharding",
    "sync_items": "data.async_item",
    "whole_step": "entry.whole_step",
    "zero_grad": "optim.zeroing",
}
_ALIASES = {"async_copy": "overlapped", "attention_query": "queries"}


def __getattr__(name: str) -> Any:
    if name in _ALIASES:
        return globals().setdefault(name, __getattr__(_ALIASES[name]))
    if name not in _HOMES:
        raise AttributeError(f"module 'autohalf' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"autohalf.runtime.{_HOMES[name]}"), name)
    return value
