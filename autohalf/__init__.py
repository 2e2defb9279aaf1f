"""What converted scripts call. The runtime loads on first use, so that importing this package does not import torch."""

import importlib
from typing import TYPE_CHECKING, Any

from . import old_paths
from .runtime.core.settings import configure as configure
from .runtime.core.settings import reset as reset

if TYPE_CHECKING:
    from .runtime.core.activity import report as report
    from .runtime.core.ranks import after_rank_0 as after_rank_0
    from .runtime.core.ranks import on_rank_0 as on_rank_0
    from .runtime.data.async_item import async_item as async_item
    from .runtime.data.async_item import later as later
    from .runtime.data.async_item import settled as settled
    from .runtime.data.async_item import sync_items as sync_items
    from .runtime.data.h2d_prefetch import async_copy as async_copy
    from .runtime.data.h2d_prefetch import overlapped as overlapped
    from .runtime.data.loading import loader as loader
    from .runtime.distributed.sharding import sharded as sharded
    from .runtime.entry.backward import backward as backward
    from .runtime.entry.backward import backward_all as backward_all
    from .runtime.entry.backward import clip_grad_norm_ as clip_grad_norm_
    from .runtime.entry.backward import grad as grad
    from .runtime.entry.backward import zero_grad as zero_grad
    from .runtime.entry.models import whole_model as whole_model
    from .runtime.entry.own_norms import grad_norm as grad_norm
    from .runtime.entry.scope import attach as attach
    from .runtime.entry.scope import autocast as autocast
    from .runtime.entry.whole_step import graphed as graphed
    from .runtime.entry.whole_step import whole_step as whole_step
    from .runtime.frameworks import framework as framework
    from .runtime.fused_ops.attention import attention_query as attention_query
    from .runtime.fused_ops.attention import queries as queries
    from .runtime.fused_ops.norms import layer_norm as layer_norm
    from .runtime.fused_ops.norms import rms_norm as rms_norm
    from .runtime.optim.optimizers import fuse as fuse
    from .runtime.params.inference_checkpoint import inference_state_dict as inference_state_dict

old_paths.install()

__version__ = "0.1.0"

# `later`, `settled`, `queries` and `overlapped` are the names that earlier releases wrote.
_NAMES_BY_MODULE = {
    "core.activity": "report",
    "core.ranks": "after_rank_0 on_rank_0",
    "data.async_item": "async_item sync_items later settled",
    "data.h2d_prefetch": "async_copy overlapped",
    "data.loading": "loader",
    "distributed.sharding": "sharded",
    "entry.backward": "backward backward_all grad clip_grad_norm_ zero_grad",
    "entry.models": "whole_model",
    "entry.own_norms": "grad_norm",
    "entry.scope": "attach autocast",
    "entry.whole_step": "whole_step graphed",
    "frameworks": "framework",
    "fused_ops.attention": "attention_query queries",
    "fused_ops.norms": "layer_norm rms_norm",
    "optim.optimizers": "fuse",
    "params.inference_checkpoint": "inference_state_dict",
}
_HOMES = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names.split()}
__all__ = sorted(["configure", "reset", *_HOMES])


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'autohalf' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"autohalf.runtime.{_HOMES[name]}"), name)
    return value
