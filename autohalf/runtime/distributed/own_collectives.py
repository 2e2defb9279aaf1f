"""O3 in a script with its own DistributedDataParallel. A collective that writes to a weight leaves no trace in it."""

import functools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..core import torch_private
from ..core.patches import Patch, Patcher
from ..core.state import runtime

_MAY_WRITE = re.compile(r"_?(all_?)?(broadcast|reduce|gather|scatter|recv|to_?all)")


def watch() -> None:
    runtime.patches.install(Patch.WRITING_COLLECTIVES, _wrap_methods)


def _wrap_methods(patcher: Patcher) -> None:
    """Every function of torch.distributed ends in one of them, however the script has imported it."""
    for name in filter(_MAY_WRITE.match, dir(dist.ProcessGroup)):
        patcher.replace(dist.ProcessGroup, name, _exposing(getattr(dist.ProcessGroup, name)))


def _exposing(collective: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(collective)
    def call(group: Any, *args: Any, **kwargs: Any) -> Any:
        with torch_private.unobserved():
            for tensor in _tensors((*args, *kwargs.values())):
                _expose_weights_in(tensor.untyped_storage())
        return collective(group, *args, **kwargs)

    return call


def _tensors(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, list | tuple):
            yield from _tensors(value)
        elif type(value) in (Tensor, torch.nn.Parameter) and value.layout == torch.strided:
            yield value


def _expose_weights_in(storage: torch.UntypedStorage) -> None:
    """Their bf16 copies are then cast anew. One without a source is stale already."""
    memory = range(storage.data_ptr(), storage.data_ptr() + storage.nbytes())
    for state in runtime.weights.values():
        if state.copy_source is not None and state.copy_source[1] in memory:
            state.is_exposed, state.copy_source = True, None
