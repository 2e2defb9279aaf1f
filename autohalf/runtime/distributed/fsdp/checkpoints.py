"""The script sees whole state dicts, of models and of optimizers. They load anywhere, on any number of ranks."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ...core import meetings, torch_private
from ...core.meetings import Business
from ...core.origins import script_location
from ...core.owned import ByObject
from ...core.patches import Patch
from ...core.state import runtime
from ...params import grad_store
from .requests import Requests, ask

# Each number's update depends on that number alone.
ELEMENTWISE = ("SGD", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "Adagrad", "Adadelta")


class _Hooked(ByObject[bool]):
    """The optimizers whose state is gathered for a state dict."""


def keep_whole(model: nn.Module) -> None:
    for part in model.modules():
        if torch_private.parameter_table(part):
            request = runtime.part(Requests).add(part, _serve_weights, _has_only_shards)
            part.register_state_dict_post_hook(functools.partial(_gather_weights, request))
            part.register_load_state_dict_pre_hook(_shard_loaded_weights)
    runtime.patches.install(
        Patch.SHARDED_STATE, lambda patcher: patcher.hook(register_optimizer_step_pre_hook(_before_step))
    )


def _whole(value: Any) -> Any:
    """On the host, since the whole may not fit a card. A write would not reach the shards, and so raises an error."""
    if not isinstance(value, DTensor):
        return value
    whole = gathered(value)
    with torch.inference_mode():
        return torch.empty_like(whole, device="cpu").copy_(whole)


def gathered(value: DTensor) -> Tensor:
    """`full_tensor` uses a coalesced all-gather, in which gloo crashes on a GPU's tensors."""
    if value.placements != (Shard(0),):
        return value.full_tensor().detach()
    size, own = value.device_mesh.size(), value.to_local().detach().flatten()
    padded = own.new_zeros(-(-value.shape[0] // size) * value.shape[1:].numel())  # the last shards may be shorter
    padded[: len(own)] = own
    shards = own.new_empty(size, len(padded))
    dist.all_gather(list(shards), padded, value.device_mesh.get_group())
    return shards.flatten()[: value.numel()].view(value.shape)


def _sharded_like(weight: Any, value: Any) -> Any:
    """Every rank has loaded the same whole, so nothing is exchanged."""
    if not isinstance(weight, DTensor) or type(value) not in (Tensor, nn.Parameter) or value.shape != weight.shape:
        return value
    value = value.clone() if value.is_inference() else value
    return distribute_tensor(value.detach(), weight.device_mesh, weight.placements, src_data_rank=None).clone()


def _require_all_ranks(*_: object) -> None:
    """Nor may a rank load while another still has to gather what was there before."""
    spans = meetings.meet(Business.GATHERING, [0])  # the blocks' numbers start at 1
    if spans is None or not spans[0].is_agreed:
        raise RuntimeError(
            f"autohalf: rank {runtime.ranks.rank} loads a state dict alone at {script_location()}, and would change "
            "only its own shard. With --fsdp, all ranks have to load at the same steps."
        )


def _has_only_shards(module: nn.Module) -> bool:
    """Not during its pass."""
    return all(w is None or isinstance(w, DTensor) for w in torch_private.parameter_table(module).values())


def _serve_weights(module: nn.Module) -> None:
    _serve(torch_private.parameter_table(module).values())


def _serve_state(optimizer: Optimizer) -> None:
    _serve(value for entry in optimizer.state.values() for value in entry.values())


def _serve(values: Iterable[Any]) -> None:
    for value in values:
        if isinstance(value, DTensor):
            gathered(value)


def _gather_weights(request: int, module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    ask(request, "asks for a state dict")
    for key in (prefix + name for name in torch_private.parameter_table(module) if prefix + name in state):
        state[key] = _whole(state[key])


def _shard_loaded_weights(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    _require_all_ranks()
    for name, weight in torch_private.parameter_table(module).items():
        if prefix + name in state:
            state[prefix + name] = _sharded_like(weight, state[prefix + name])


def _gather_state(request: int, optimizer: Optimizer, saved: dict[str, Any]) -> None:
    ask(request, "asks for an optimizer's state")
    saved["state"] = {key: {name: _whole(v) for name, v in entry.items()} for key, entry in saved["state"].items()}


@torch_private.outside_the_compiler
def _before_step(optimizer: Optimizer, args: tuple, kwargs: dict) -> None:
    """State that was made or loaded whole is sharded here."""
    if not grad_store.has_shards(weights := grad_store.parameters_of(optimizer)):
        return
    if optimizer not in (hooked := runtime.part(_Hooked)):
        if type(optimizer) not in [getattr(torch.optim, name) for name in ELEMENTWISE]:
            raise RuntimeError(f"autohalf: {type(optimizer).__name__} may need whole weights, and --fsdp shards them")
        hooked.set(optimizer, True)
        request = runtime.part(Requests).add(optimizer, _serve_state)
        optimizer.register_state_dict_post_hook(functools.partial(_gather_state, request))
        optimizer.register_load_state_dict_pre_hook(_require_all_ranks)
    rates = hash(tuple(float(group["lr"]) for group in optimizer.param_groups)) >> 2
    if not meetings.meet_for_certain(Business.STEP, [rates])[0].is_agreed:
        raise RuntimeError("autohalf: the ranks' learning rates differ. Do they follow a rank's own figure?")
    for weight in weights:
        entry = optimizer.state.get(weight, {})
        entry.update({name: _sharded_like(weight, value) for name, value in entry.items()})
