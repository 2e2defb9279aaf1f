"""`--fsdp` in a script with its own process group: the model in its DistributedDataParallel is sharded.

The wrapper stays, for its attributes and checkpoint keys, but only hands its calls on. The script's samplers, losses
and collectives stay as they are.
"""

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ...casting.context import suspended
from ...core import meetings, ranks, torch_private
from ...core.meetings import Business
from ...core.origins import Origin, origin_of_namespace, script_location
from ...core.owned import ByObject
from ...core.patches import Patch, Patcher
from ...core.refusals import FastPath, refuse
from ...core.state import ModelState, runtime
from ..patching import replace_also_where_imported
from .gathered import GatheredWeights
from .models import shard

_COLLECTIVES = (
    "all_gather", "all_gather_into_tensor", "all_gather_object", "all_reduce", "all_to_all", "all_to_all_single",
    "barrier", "broadcast", "broadcast_object_list", "gather", "gather_object", "monitored_barrier", "reduce",
    "reduce_scatter", "reduce_scatter_tensor", "scatter", "scatter_object_list",
)  # fmt: skip


class _Record:
    def __init__(self) -> None:
        self.seen: ByObject[bool] = ByObject()
        self.has_whole_model = False


def take_over(wrapper: DistributedDataParallel, model: ModelState, blocks_of: Callable[[nn.Module], list]) -> None:
    """At its first call with gradients. A model that cannot be sharded keeps its wrapper."""
    record = runtime.part(_Record)
    if wrapper in record.seen:
        return
    record.seen.set(wrapper, True)
    cause = "another model is trained whole" if record.has_whole_model else None
    if type(wrapper) is not DistributedDataParallel or wrapper.process_group is not dist.group.WORLD:
        cause = "its wrapper is not torch's own, or spans only some ranks"
    if wrapper.parameters_to_ignore:
        cause = "its wrapper leaves some tensors to each rank"
    if cause:
        refuse(FastPath.SHARDING, model.name, cause, "It stays whole on every rank.")
    else:
        ranks.enter_group()
        shard(model, wrapper.module, blocks_of(wrapper.module))
    if model.is_sharded:
        meet_before_collectives()
        # The reducer has buckets for the whole gradients, and the logger holds it.
        vars(wrapper).update(reducer=None, logger=None, forward=functools.partial(_forward, weakref.proxy(wrapper)))
    else:
        record.has_whole_model = True
        if not runtime.part(GatheredWeights).exist:
            runtime.ranks.size = 0  # the backward passes stay the script's own affair


def _forward(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    """What DistributedDataParallel does beside its exchange."""
    with suspended(), torch_private.unobserved():
        if wrapper.will_sync_module_buffers():
            _meet()
            _broadcast(list(wrapper.module.buffers()))
        wrapper.require_forward_param_sync = torch.is_grad_enabled() and wrapper.require_backward_grad_sync
        if wrapper.device_ids and (args or kwargs):
            (args,), (kwargs,) = wrapper.to_kwargs(args, kwargs, wrapper.device_ids[0])
    return wrapper.module(*args, **kwargs)


@torch.no_grad()
def _broadcast(buffers: list[Tensor]) -> None:
    """Through `.data`, since an earlier pass may have saved them for its backward."""
    for dtype in dict.fromkeys(buffer.dtype for buffer in buffers):
        alike = [buffer.data for buffer in buffers if buffer.dtype == dtype]
        dist.broadcast(flat := torch.cat([buffer.flatten() for buffer in alike]), 0)
        parts = flat.split([buffer.numel() for buffer in alike])
        torch_private.copy_(alike, list(map(Tensor.view_as, parts, alike)))


def _meet() -> None:
    if meetings.takes_part() and meetings.meet(Business.COLLECTIVE) is None:
        raise RuntimeError(f"autohalf: rank {runtime.ranks.rank} waits for the others at {script_location()} in vain")


def meet_before_collectives() -> None:
    """A rank that waits in a barrier could not hand over its shards to one that saves."""
    runtime.patches.install(Patch.OWN_COLLECTIVES, _replace_collectives)


def _replace_collectives(patcher: Patcher) -> None:
    def meeting_first(collective: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(collective)
        def call(*args: Any, **kwargs: Any) -> Any:
            if origin_of_namespace(sys._getframe(1).f_globals) in (Origin.USER, Origin.LIBRARY):
                _meet()
            return collective(*args, **kwargs)

        return call

    def put_off(destroy: Callable[..., Any]) -> Callable[..., Any]:
        """Until the process ends. The script may go on to evaluate or save."""

        @functools.wraps(destroy)
        def call(group: Any = None) -> None:
            is_scripts = origin_of_namespace(sys._getframe(1).f_globals) in (Origin.USER, Origin.LIBRARY)
            if not is_scripts or group not in (None, dist.group.WORLD):
                destroy(group)
            elif sys.exc_info()[0] is None:  # and not in a `finally` after an error
                meetings.meet(Business.LEAVING)

        return call

    wrappers = dict.fromkeys(_COLLECTIVES, meeting_first) | {"destroy_process_group": put_off}
    replace_also_where_imported(patcher, dist, wrappers)
