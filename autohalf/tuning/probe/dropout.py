"""Changes a run's dropout: to other masks, which shows its noise, or to none, which makes two runs comparable."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...common.after_import import patch


def draw_other_masks() -> None:
    patch(F, "dropout", _other_mask)


def _other_mask(original: Callable[..., Any], input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """On the CPU, dropout shares its random stream with the data, so the same draws are used in another order."""
    if not input.is_cpu or input.is_nested:
        return original(input, *args, **kwargs)
    return input * original(torch.ones_like(input), *args, **kwargs).flip(list(range(input.dim())))


def switch_off() -> None:
    for name in ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout"):
        patch(F, name, lambda _, input, *args, **kwargs: input)
    patch(torch, "dropout", lambda _, input, *args, **kwargs: input)
    patch(F, "scaled_dot_product_attention", _attention_without_dropout)
    patch(torch.nn.RNNBase, "__init__", _recurrent_without_dropout)


def _attention_without_dropout(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Tensor:
    if len(args) > 4:
        return original(*args[:4], 0.0, *args[5:], **kwargs)
    return original(*args, **kwargs | {"dropout_p": 0.0})


def _recurrent_without_dropout(original: Callable[..., Any], layer: Any, *args: Any, **kwargs: Any) -> None:
    original(layer, *args, **kwargs)
    layer.dropout = 0.0
