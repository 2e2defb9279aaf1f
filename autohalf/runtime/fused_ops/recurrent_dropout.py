"""Runs an RNN with dropout between its layers one layer at a time, with ordinary dropout, where a graph is to hold it.

cuDNN keeps the state of its own dropout to itself, and frees it when the script seeds again. A replay would go on
writing there.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..core import torch_private
from ..core.patches import Patch
from ..core.state import runtime
from ..core.thread_state import thread


def has_own_dropout(module: nn.Module) -> bool:
    return isinstance(module, nn.RNNBase) and bool(module.dropout) and module.num_layers > 1


def can_be_split(module: nn.Module) -> bool:
    """Given one layer of an RNN without biases, cuDNN would take the next layer's weights for them."""
    return bool(module.bias)


def split_under_graphs() -> None:
    intercept = functools.partial(torch_private.intercept_rnns, around=_layer_by_layer, is_wanted=_is_for_a_graph)
    runtime.patches.install(Patch.RNN_DROPOUT, intercept)


def _is_for_a_graph() -> bool:
    return not torch.compiler.is_compiling() and (thread.has_graph_owner or thread.in_trial_run)


def _layer_by_layer(plain: Callable[..., tuple], x: Tensor, *args: Any) -> tuple:
    sizes = args[:1] if isinstance(args[2], list | tuple) else ()  # of a packed sequence's batches
    state, weights, has_biases, layers, dropout, trains, is_bidirectional, *layout = args[len(sizes) :]
    if not (dropout and trains and layers > 1 and has_biases):
        return plain(x, *args)
    rows, count, last_states = 1 + is_bidirectional, len(weights) // layers, []
    for layer in range(layers):
        own_rows, own_weights = slice(layer * rows, (layer + 1) * rows), weights[layer * count : (layer + 1) * count]
        own_state = state[own_rows] if isinstance(state, Tensor) else tuple(part[own_rows] for part in state)
        x = nn.functional.dropout(x, dropout) if layer else x
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous chunk")
            x, *last = plain(x, *sizes, own_state, own_weights, has_biases, 1, 0.0, True, is_bidirectional, *layout)
        last_states.append(last)
    return x, *map(torch.cat, zip(*last_states, strict=True))
