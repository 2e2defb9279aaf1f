"""Shards a model when it first trains. Until then it is whole, so the script builds, edits and loads it as it did."""

import collections
import functools
import gc
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from ...casting.context import suspended
from ...casting.policy import low_dtype
from ...core import activity, meetings, torch_private
from ...core.meetings import Business
from ...core.refusals import FastPath, refuse
from ...core.state import ModelState, runtime
from .. import replicas
from . import checkpoints
from .gathered import GatheredWeights
from .requests import Requests

Slot = tuple[dict[str, Any], str, Tensor]  # a table of parameters, a name in it, and the whole weight
_DICTS = (dict, collections.defaultdict, collections.OrderedDict)


def shard(model: ModelState, module: nn.Module, blocks: list[nn.Module]) -> None:
    """A model that cannot be sharded stays whole on every rank, as under `--ddp`."""
    weights, gathered = list[Tensor](module.parameters()), runtime.part(GatheredWeights)
    has_whole_ones = any(weight.requires_grad for weight in runtime.part(replicas.Replicas).alive())
    cause = _obstacle(module, weights) or (has_whole_ones and "another model is trained whole")
    (causes,) = meetings.meet_for_certain(Business.BACKWARD, [bool(cause)])
    if not any(weight.requires_grad for weight in weights):
        return refuse(FastPath.SHARDING, model.name, "it has no trained weight", quiet=True)
    if causes.most:
        cause = cause or "another rank cannot shard it"
        return refuse(FastPath.SHARDING, model.name, cause, "It stays whole on every rank.")
    runtime.part(Requests).kept_alive.clear()
    replicas.take_rank_0s([*weights, *module.buffers()])
    recipe, slots = model.recipe, _slots(module)
    policy = MixedPrecisionPolicy(
        param_dtype=low_dtype(recipe, model.device) if recipe.level == "O3" else None,
        reduce_dtype=torch.bfloat16 if recipe.compress_gradients else torch.float32,
        cast_forward_inputs=False,  # the level's own rules decide that, op by op
    )
    mesh = DeviceMesh.from_group(dist.group.WORLD, model.device.type)  # type: ignore[arg-type]
    units: list[Any] = [*_without_shared_weights(module, blocks, slots), module]
    with suspended():
        for unit in units:
            own = [slot for slot in _slots(unit) if type(slot[2]) is nn.Parameter]
            with torch_private.wrapping_new_hooks(unit, _outside_the_cast_rules):
                fully_shard(unit, mesh=mesh, mp_policy=policy, reshard_after_forward=True)
            gathered.watch(model, unit, own)
    # By default it follows the earlier forward passes, among them those that one rank has made alone.
    for place, unit in enumerate(units):
        unit.set_modules_to_backward_prefetch([units[max(place - 1, 0)]])
    _replace_everywhere(slots)
    checkpoints.keep_whole(module)
    model.is_sharded, model.process_group = True, dist.group.WORLD
    activity.count(activity.Event.SHARDED_MODEL)
    if recipe.level != "O0":
        refuse(FastPath.AUDIT, model.name, "a sharded model cannot be run an extra time")
    return None


def _slots(module: nn.Module) -> list[Slot]:
    tables = map(torch_private.parameter_table, module.modules())
    return [(table, name, weight) for table in tables for name, weight in table.items() if weight is not None]


def _without_shared_weights(module: nn.Module, blocks: list[nn.Module], slots: list[Slot]) -> list[nn.Module]:
    """The others are gathered with the rest of the model."""
    uses = collections.Counter(id(weight) for *_, weight in slots)
    parts = collections.Counter(id(part) for _, part in module.named_modules(remove_duplicate=False))
    return [
        block
        for block in blocks
        if all(uses[id(weight)] == 1 for weight in block.parameters())
        and all(parts[id(part)] == 1 for part in block.modules() if torch_private.parameter_table(part))
    ]


def _obstacle(module: nn.Module, weights: list[Tensor]) -> str | None:
    for part in module.modules():
        if isinstance(part, nn.RNNBase):
            return "an RNN keeps its weights in a buffer of its own"
        if isinstance(part, nn.Embedding | nn.EmbeddingBag) and part.max_norm is not None:
            return "an embedding with max_norm writes to its weight"
        if torch_private.is_compiled(part) or isinstance(part, torch.jit.ScriptModule):
            return "the script compiles it"
    if weights[0].device.type == "cuda" and weights[0].device.index != torch.cuda.current_device():
        return "its card is not the one that torch.cuda.set_device has chosen"
    for weight in weights:
        if type(weight) is not nn.Parameter:
            return "a weight is lazy, or belongs to a model that is sharded already"
        if weight.dim() == 0 or not weight.is_contiguous() or weight.dtype != torch.float32:
            return "a weight is a scalar, or no contiguous fp32 tensor"
        if weight.device != weights[0].device or torch_private.has_gradient_hooks(weight) or weight.grad is not None:
            return "a weight lies on another device, or has a hook or a gradient"
    return None


def _replace_everywhere(slots: list[Slot]) -> None:
    """In optimizers' groups and state, and in the script's own lists. Whatever else holds a weight finds it empty."""
    shards = {id(weight): table[name] for table, name, weight in slots}
    for holder in gc.get_objects():
        if type(holder) is list and not shards.keys().isdisjoint(map(id, holder)):
            holder[:] = [shards.get(id(item), item) for item in holder]
        elif type(holder) in _DICTS and not shards.keys().isdisjoint(map(id, (*holder, *holder.values()))):
            for key, value in list(holder.items()):
                if id(key) in shards:
                    del holder[key]
                holder[shards.get(id(key), key)] = shards.get(id(value), value)
    for *_, weight in slots:
        vars(shards[id(weight)]).update(vars(weight))
        weight.grad, weight.data = None, weight.new_empty(0)
        runtime.weight(weight).is_replaced = True


def _outside_the_cast_rules(hook: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(hook)
    def call(*args: Any, **kwargs: Any) -> Any:
        with suspended(), torch_private.unobserved():
            return hook(*args, **kwargs)

    return call
