"""On a torch that autohalf was not tested with, tries the private API of each fast path, and leaves out what fails.

The checks run as the script starts. So they use no GPU, no random numbers and no backward pass, whose threads would
keep the script from forking.
"""

import contextlib
import dataclasses
import re
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.overrides import BaseTorchFunctionMode

from ....recipe import Recipe
from .. import torch_private as api
from ..origins import Location
from ..patches import Patcher
from ..refusals import FastPath, first_line, refuse
from . import lookups

TESTED_VERSIONS = ("2.11", "2.13", "2.14")


def is_tested(version: str) -> bool:
    """A nightly build, or a container's "2.8.0a0", is not that release."""
    release = re.fullmatch(r"(\d+\.\d+)\.\d+(\+.*)?", version)
    return release is not None and release[1] in TESTED_VERSIONS


def usable_part(recipe: Recipe) -> Recipe | None:
    """None if the script has to run as it would with AUTOHALF=off."""
    if is_tested(torch.__version__):
        return recipe
    if not _passes(FastPath.MIXED_PRECISION, "The script runs as it would with AUTOHALF=off. "):
        if recipe.ddp:
            raise RuntimeError(f"autohalf: ddp=True cannot run on torch {torch.__version__}")
        return None
    changes: dict[str, Any] = {}
    if recipe.level == "O3" and not _passes(FastPath.BF16_WEIGHTS):
        changes["level"] = "O2"
    if recipe.level != "O0" and recipe.dtype != "bf16" and not _passes(FastPath.LOSS_SCALING):
        changes["dtype"] = "bf16"  # it needs none
    if recipe.graphs and not _passes(FastPath.CUDA_GRAPHS):
        changes["graphs"] = False
    if recipe.compile != "off" and not _passes(FastPath.COMPILE):
        changes["compile"] = "off"
    if changes.get("compile", recipe.compile) != "off" and recipe.fuse_backward:
        changes["fuse_backward"] = _passes(FastPath.FUSED_BACKWARD)
    lookups.takes_fused_steps = _passes(FastPath.FUSED_OPTIMIZER)
    return dataclasses.replace(recipe, **changes)


def failure_of(path: FastPath) -> str | None:
    try:
        with contextlib.ExitStack() as undo, torch.device("cpu"), torch.enable_grad():
            if wrong := [name for name, holds in _CHECKS[path](Patcher(undo)).items() if not holds]:
                return f"{wrong[0]} works differently"
    except Exception as error:
        return f"{type(error).__name__}: {first_line(error)}"
    return None


def _passes(path: FastPath, consequence: str = "") -> bool:
    if failure := failure_of(path):
        cause = f"a private API of torch {torch.__version__} failed its self-check ({failure})"
        remedy = f"{consequence}Upgrade autohalf, or use torch {TESTED_VERSIONS[-1]}."
        refuse(path, "this script", cause, remedy, where=Location("", 0))
    return failure is None


def _ones() -> torch.Tensor:
    return torch.ones(2, dtype=torch.float32, device="cpu")


def _basics(patcher: Patcher) -> dict[str, bool]:
    """What every level and executor builds on."""
    if lookups.missing:
        raise LookupError(f"{lookups.missing[0]} is gone")
    return _modes() | _autograd(patcher) | _modules() | _storages()


def _modes() -> dict[str, bool]:
    seen: list[Any] = []

    class Functions(BaseTorchFunctionMode):
        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            seen.append(function)
            return function(*args, **kwargs or {})

    class Ops(api.DispatchMode):
        def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            seen.append(api.schema_of(op).name)
            return op(*args, **kwargs or {})

    x = _ones()
    api.thread_settings()()
    with Functions() as mode:
        is_innermost = api.innermost_mode() is mode
        with api.unobserved():
            torch.sin(x)
        with api.without_innermost_mode():
            torch.sin(x)
        torch.cos(x)
    with Ops():
        torch.neg(x)
    leaves, structure = api.tree_flatten({"a": (1, [2])})
    return {
        "the stack of modes": is_innermost and seen == [torch.cos, "aten::neg"],
        "pytree": api.tree_unflatten(leaves[::-1], structure) == {"a": (2, [1])},
    }


def _autograd(patcher: Patcher) -> dict[str, bool]:
    class Double(torch.autograd.Function):
        forward = backward = staticmethod(lambda context, x: 2 * x)  # type: ignore[assignment]

    def noting(item: Any) -> Any:
        seen.append(item)
        return item

    seen: list[Any] = []
    x = _ones().requires_grad_()
    api.intercept_custom_functions(patcher, lambda kind, apply, args, _: noting(kind) and apply(*args))
    api.intercept_recomputation(patcher, noting)
    doubled = Double.apply(x)  # held, since an older torch frees a Function's node with its last result
    node, had_hooks = doubled.grad_fn, api.has_gradient_hooks(x)
    x.register_hook(print)
    is_idle = not (api.in_backward() or api.in_function_transform() or api.has_saved_tensor_hooks())
    return {
        "Function.apply": seen == [Double] and api.function_of(node) is Double,
        "the autograd graph": api.leaf_of(node.next_functions[0][0]) is x,
        "a tensor's hooks": not had_hooks and api.has_gradient_hooks(x),
        "the autograd engine": is_idle and api.accumulates_all_grads(),
    }


def _modules() -> dict[str, bool]:
    layer = nn.BatchNorm1d(2, device="cpu")
    is_plain = not (api.has_own_hooks(layer) or api.is_compiled(layer) or api.is_replica(layer))
    layer.register_forward_hook(print)
    layer.register_full_backward_hook(print)
    api.global_hooks()
    has_tables = "weight" in api.parameter_table(layer) and "running_mean" in api.buffer_table(layer)
    return {
        "a module's hooks": is_plain and api.has_output_hooks(layer) and any(api.backward_hooks(layer)),
        "a module's tables": has_tables and all(name in vars(layer) for name in api.MODULE_TABLES),
    }


def _storages() -> dict[str, bool]:
    x = _ones()
    api.without_version(x).add_(1)
    api.add_([x], [_ones()])
    version, (cast,) = api.version_of(x), api.cast_all([x], torch.bfloat16)
    return {
        "a tensor's version": (version, api.version_of(x.add_(1))) == (1, 2),
        "a tensor's storage": api.storage_key(x) == api.storage_key(x[1:]) != api.storage_key(cast),
        "a view's base": api.base_of(x[1:]) is x and api.has_storage(x),
        "a multi-tensor op": cast.tolist() == [3, 3],
    }


def _loss_scaling(patcher: Patcher) -> dict[str, bool]:
    x = _ones()
    overflows = [bool(api.unscale_([tensor], 0.5)) for tensor in (x, _ones() / 0)]
    return {"unscaling": overflows == [False, True] and x.tolist() == [0.5, 0.5]}


def _bf16_weights(patcher: Patcher) -> dict[str, bool]:
    weight = nn.Parameter(_ones())
    was_aliased, alias = api.is_aliased(weight), weight.detach()
    return {"the count of a storage's users": not was_aliased and api.is_aliased(alias)}


def _cuda_graphs(patcher: Patcher) -> dict[str, bool]:
    """A replay is valid only if such calls in a forward pass are noticed."""
    acting = (torch.autograd.backward, torch.save, torch.Tensor.register_hook, torch.cuda.synchronize)
    with torch.autograd.graph.save_on_cpu():
        sees_hooks = api.has_saved_tensor_hooks()
    api.intercept_causal_test(patcher, bool)
    api.intercept_rnns(patcher, max, bool)
    with api.visible_uploads(), api.DispatchMode(), api.without_dispatch_mode():
        _ones()
    return {
        "a function with side effects": all(api.action_of(function.__code__) for function in acting),
        "the hooks on saved tensors": sees_hooks,
    }


def _compile(patcher: Patcher) -> dict[str, bool]:
    """Whatever raises only as a model is compiled is refused then."""
    from torch._inductor.compile_fx import compile_fx

    api.mark_as_varying(_ones(), 0)
    api.never_compile_on_its_own((lambda: None).__code__)
    with api.exact_floats(), api.warnings_afterwards():
        return {"Inductor": callable(compile_fx)}


def _fused_backward(patcher: Patcher) -> dict[str, bool]:
    if not api.may_rewrite_joint_graphs():
        return {}
    api.JointRewrite({}, api.sort_topologically, "").for_inductor()
    api.sort_topologically(torch.fx.Graph())
    names = [argument.name for argument in api.schema_of(api.rms_norm_backward_op()).arguments]
    return {
        "RMSNorm's backward op": names[1:] == ["input", "normalized_shape", "rstd", "weight", "output_mask"],
        "an unchecked view": api.unchecked_view_op()(_ones(), [2, 1]).shape == (2, 1),
    }


def _fused_step(patcher: Patcher) -> dict[str, bool]:
    settings = types.SimpleNamespace(
        step=1, lr=0.5, beta1=0.5, beta2=0.75, weight_decay=0.5, eps=0.0, maximize=False, decoupled=True
    )
    weight, moments = _ones(), {"exp_avgs": [0 * _ones()], "exp_avg_sqs": [0 * _ones()]}
    api.fused_adam_(types.SimpleNamespace(settings=settings, params=[weight], grads=[2 * _ones()], **moments))
    return {"the fused Adam kernel": weight.tolist() == [0.25, 0.25]}


_CHECKS: dict[FastPath, Callable[[Patcher], dict[str, bool]]] = {
    FastPath.MIXED_PRECISION: _basics,
    FastPath.LOSS_SCALING: _loss_scaling,
    FastPath.BF16_WEIGHTS: _bf16_weights,
    FastPath.CUDA_GRAPHS: _cuda_graphs,
    FastPath.COMPILE: _compile,
    FastPath.FUSED_BACKWARD: _fused_backward,
    FastPath.FUSED_OPTIMIZER: _fused_step,
}
