"""Every use of a private torch API. The test_torch_private files in tests/runtime/core hold each to its contract."""

import contextlib
import functools
import logging
import operator
import os
import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import torch.utils.checkpoint
from torch import Tensor

from ..patches import Patcher
from . import joint_graphs, script_features
from .joint_graphs import *  # noqa: F403
from .lookups import private as _private
from .modules import *  # noqa: F403
from .script_features import *  # noqa: F403
from .tracing import *  # noqa: F403
from .updates import *  # noqa: F403

AnyFunction = TypeVar("AnyFunction")

COMPILER_PACKAGE = "torch._dynamo"  # until it is imported, nothing is being compiled
tree_flatten = _private("torch.utils._pytree:tree_flatten")
tree_unflatten = _private("torch.utils._pytree:tree_unflatten")
tree_leaves = _private("torch.utils._pytree:tree_leaves")
tree_map = _private("torch.utils._pytree:tree_map")
GRADIENT_ATTRIBUTES = ("grad", "_grad")
ARGUMENT_CHECK = "_is_all_true"  # the op that distributions ask before they raise
unobserved = _private("torch._C:DisableTorchFunction", contextlib.nullcontext)
subclasses_unobserved = _private("torch._C:DisableTorchFunctionSubclass", contextlib.nullcontext)
observed = _private("torch._C:_EnableTorchFunction", contextlib.nullcontext)
innermost_mode = _private("torch.overrides:_get_current_function_mode")
without_innermost_mode = _private("torch.overrides:_pop_mode_temporarily")
# `torch.compiler.disable`, without importing the compiler at once.
outside_the_compiler = _private("torch:_disable_dynamo", torch.compiler.disable)
_python_dispatch = _private("torch.utils._python_dispatch")
_TorchDispatchMode: Any = _private("torch.utils._python_dispatch:TorchDispatchMode", object)


class DispatchMode(_TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled under ours, and the wrapper would cost time at every op

    # torch's own also set flags for the whole process, which threads that enter and leave in turn would leave on.
    def __enter__(self) -> "DispatchMode":
        _python_dispatch._push_mode(self)
        return self

    def __exit__(self, *error: object) -> None:
        _python_dispatch._pop_mode()


@contextlib.contextmanager
def without_dispatch_mode() -> Iterator[None]:
    """Without the innermost one."""
    mode = _python_dispatch._pop_mode()
    try:
        yield
    finally:
        _python_dispatch._push_mode(mode)


@contextlib.contextmanager
def visible_uploads() -> Iterator[None]:
    """`torch.tensor(values, device=gpu)` then makes its copy to the GPU where a dispatch mode sees it."""
    before = torch._C._only_lift_cpu_tensors()
    try:
        torch._C._set_only_lift_cpu_tensors(True)
        yield
    finally:
        torch._C._set_only_lift_cpu_tensors(before)


def runs_while_tracing(function: AnyFunction) -> AnyFunction:
    """`torch.compiler.assume_constant_result`, without importing the compiler at once."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def never_compile_on_its_own(code: types.CodeType) -> None:
    """torch.compile may still trace through the code, but does not start a graph at it."""
    from torch._dynamo.eval_frame import skip_code

    skip_code(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            never_compile_on_its_own(constant)


def intercept_custom_functions(
    patcher: Patcher, around: Callable[[type, Callable[..., Any], tuple, dict], Any]
) -> bool:
    """Route `Function.apply` through `around`. Returns whether that reaches an `apply` bound to a name earlier."""
    native = vars(torch._C._FunctionBase)["apply"]
    through_python = vars(torch.autograd.Function)["apply"] is not native  # until torch 2.13
    owner: Any = torch.autograd.function._SingleLevelFunction if through_python else torch.autograd.Function

    def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        return around(cls, native.__get__(None, cls), args, kwargs)

    never_compile_on_its_own(apply.__code__)
    patcher.replace(owner, "apply", classmethod(apply))
    return through_python


def intercept_recomputation(patcher: Patcher, wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Pass the function that non-reentrant checkpointing will recompute through `wrap`, when it first runs."""
    frame: Any = torch.utils.checkpoint._CheckpointFrame
    original = frame.__init__

    @functools.wraps(original)
    def initialise(self: Any, recompute: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        original(self, wrap(recompute), *args, **kwargs)

    patcher.replace(frame, "__init__", initialise)


def is_being_compiled() -> bool:
    """Also in the compiler's own code, which looks at each weight's gradient."""
    return torch.compiler.is_compiling() or torch._guards.CompileContext.try_get() is not None


def cards_of_the_driver() -> int:
    """`torch.cuda.device_count` may go by the variables, which the driver may have read before they changed."""
    return torch._C._cuda_getDeviceCount()


def replays_leave_generators_alone() -> bool:
    """Whether a graph that draws nothing may replay beside one that does. It could otherwise set that one's seed."""
    return torch.__version__ >= "2.11"


def is_only_mode(mode: Any) -> bool:
    return torch._C._len_torch_function_stack() == 1 and torch._C._get_function_stack_at(0) is mode


def backward_pass_id() -> int:
    return torch._C._current_graph_task_id()


def in_backward() -> bool:
    return backward_pass_id() != -1


def has_saved_tensor_hooks() -> bool:
    """As under non-reentrant checkpointing or `save_on_cpu`."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def after_this_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def let_step_unscale(optimizer: Any) -> None:
    """GradScaler then leaves unscaling, and the skip after an overflow, to the optimizer's step."""
    optimizer._step_supports_amp_scaling = True


def accumulates_all_grads() -> bool:
    """In a backward pass: False for `autograd.grad` and `backward(inputs=...)`, which leave other leaves alone."""
    return torch.autograd._is_checkpoint_valid()


def inductor(
    graph: torch.fx.GraphModule, inputs: list[Any], rewrite: joint_graphs.JointRewrite | None = None
) -> Callable[..., Any]:
    from torch._inductor.compile_fx import compile_fx

    # Torch's own dropout kernel is faster than the generated one, and draws the masks that eager code draws.
    patches = {"fallback_random": True}
    values = map(example_value, graph.graph.nodes)
    has_sums = any(sign in str(value.shape) for value in values if isinstance(value, Tensor) for sign in "+-")
    if has_sums and hasattr(torch._inductor.config.triton, "mix_order_reduction"):
        patches["triton.mix_order_reduction"] = False  # torch 2.11 writes a size such as `n - 1` without its brackets
    with torch._inductor.config.patch(patches):  # the table of decompositions depends on `fallback_random`
        decompositions, passes = rewrite.for_inductor() if rewrite else (None, {})
    return compile_fx(graph, inputs, config_patches=patches | passes, decompositions=decompositions)  # type: ignore[return-value]


def exact_floats() -> contextlib.AbstractContextManager:
    """Otherwise a float that changes becomes a tensor, and ops such as `clamp` go on using its first value."""
    return torch._dynamo.config.patch(specialize_float=True)


def eager_roundings() -> contextlib.AbstractContextManager:
    """Generated kernels then round to 16 bits after each op, as eager code does, and not once at their end."""
    from torch._inductor import config

    return config.patch(emulate_precision_casts=True)


@contextlib.contextmanager
def warnings_afterwards() -> Iterator[None]:
    """Compiled code then gives its warnings when it has run. Otherwise one is a graph break."""
    config = torch._dynamo.config
    # Hugging Face adds this method to all loggers. The eager passes have given its warning.
    once = {method} if (method := getattr(logging.Logger, "warning_once", None)) else set()
    with (
        contextlib.ExitStack() as undo,
        config.patch(
            reorderable_logging_functions={*config.reorderable_logging_functions, warnings.warn},
            ignore_logger_methods={*config.ignore_logger_methods, *once},
        ),
    ):
        # torch 2.11 cannot put that setting into its own statistics, and would print a stack trace for each graph.
        Patcher(undo).replace(logging.getLogger("torch._dynamo.metrics_context"), "disabled", True)
        yield


def example_value(node: torch.fx.Node) -> Any:
    return node.meta.get("example_value")


def retype_input(node: torch.fx.Node, like: Tensor, dtype: torch.dtype) -> Tensor:
    """Changes the dtype of a traced graph's input. Returns the example to compile it with."""
    faking = torch._guards.TracingContext.get().fake_mode
    real = torch.empty_like(like, dtype=dtype).requires_grad_(like.requires_grad)
    node.meta["example_value"] = fake = faking.from_tensor(real, static_shapes=True)  # type: ignore[union-attr]
    return fake


def mark_as_varying(tensor: Tensor, dimension: int) -> None:
    """Spares torch.compile the graph for a fixed size that it would make first."""
    torch._dynamo.maybe_mark_dynamic(tensor, dimension)


def is_compiled_function(function: type) -> bool:
    """The autograd Function through which a compiled graph is differentiated."""
    return function.__module__.startswith("torch._functorch")


def in_function_transform() -> bool:
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


def function_of(node: Any) -> type | None:
    """The `autograd.Function` behind a graph node, if it was written in Python."""
    return getattr(node, "_forward_cls", None)


def base_of(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def is_aliased(tensor: Tensor) -> bool:
    """Whether another tensor uses the same memory."""
    handle = tensor.untyped_storage()  # held, since torch 2.8 counts a handle only for as long as it is
    return torch._C._storage_Use_Count(handle._cdata) > 2  # the tensor, and the handle


def storage_key(tensor: Tensor) -> int:
    """The same for all views of one allocation, for as long as that lives."""
    try:
        return torch._C._storage_address(tensor)  # type: ignore[attr-defined]
    except RuntimeError:  # it is sparse, say
        return id(tensor)


def without_version(tensor: Tensor) -> Tensor:
    """The same memory, for a write that autograd must not count. Unlike `.data`, this passes no patch."""
    return torch._C.TensorBase.data.__get__(tensor)  # type: ignore[attr-defined]


def rebind(tensor: Tensor, memory: Tensor) -> None:
    """`tensor.data = memory`, past any patch."""
    torch._C.TensorBase.data.__set__(tensor, memory)  # type: ignore[attr-defined]


def has_storage(tensor: Tensor) -> bool:
    return torch._C._has_storage(tensor) and not tensor.is_nested


def stored_values(sparse: Tensor) -> Tensor:
    """Without coalescing, so that writes reach the tensor."""
    return sparse._values()


def version_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


versions_of_weights = functools.partial(map, operator.attrgetter("_version"))


def schema_of(op: Any) -> Any:
    """None for a higher-order operator, such as `cond`."""
    return getattr(op, "_schema", None)


def leaf_of(node: Any) -> Tensor | None:
    """The tensor whose gradient this autograd node accumulates."""
    return getattr(node, "variable", None) if not node.next_functions else None


def action_of(code: types.CodeType) -> tuple[str, bool] | None:
    """What this function of torch's does beyond computing, and whether that cannot be undone."""
    actions = {
        ("backward", "__init__.py"): ("it runs a backward pass itself", True),
        ("wrapper", "optimizer.py"): ("it takes an optimizer's step", True),
        ("zero_grad", "optimizer.py"): ("it zeroes gradients", True),
        ("zero_grad", "module.py"): ("it zeroes gradients", True),
        ("save", "serialization.py"): ("it writes a file", True),
        ("register_hook", "_tensor.py"): ("it registers a hook on a tensor", False),
        ("manual_seed", "random.py"): ("it seeds the random generator", True),
        ("synchronize", "__init__.py"): ("it waits for the GPU", False),
        ("synchronize", "streams.py"): ("it waits for the GPU", False),
        ("get_cached_parametrization", "parametrize.py"): ("it runs under parametrize.cached()", True),
        ("materialize", "parameter.py"): ("it initialises a lazy module", True),
    }
    return actions.get((code.co_name, os.path.basename(code.co_filename)))


def thread_settings() -> Callable[[], None]:
    """Returns what puts this thread's modes and switches back as they are now."""
    depth, enabled = torch._C._len_torch_function_stack(), torch._C._get_torch_function_state()  # type: ignore[attr-defined]
    switches = [(kind, torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in ("cpu", "cuda")]
    dispatch_depth, with_hooks = torch._C._len_torch_dispatch_stack(), has_saved_tensor_hooks()
    with_gradients, caches = torch.is_grad_enabled(), torch.is_autocast_cache_enabled()
    open_blocks = script_features.autocast_depth()

    def restore() -> None:
        while torch._C._len_torch_function_stack() > depth:
            torch._C._pop_torch_function_stack()
        while torch._C._len_torch_dispatch_stack() > dispatch_depth:
            _python_dispatch._get_current_dispatch_mode().__exit__(None, None, None)  # type: ignore[union-attr]
        while has_saved_tensor_hooks() and not with_hooks:
            torch._C._autograd._pop_saved_tensors_default_hooks()
        torch._C._set_torch_function_state(enabled)  # type: ignore[attr-defined]
        for kind, is_on, dtype in switches:
            torch.set_autocast_enabled(kind, is_on)
            torch.set_autocast_dtype(kind, dtype)
        torch.set_grad_enabled(with_gradients)
        torch.set_autocast_cache_enabled(caches)
        script_features.set_autocast_depth(open_blocks)

    return restore


def tensor_hooks(tensor: Tensor) -> dict[int, Callable[[Tensor], Any]]:
    return tensor._backward_hooks or {}


def has_accumulation_hooks(tensor: Tensor) -> bool:
    return bool(tensor._post_accumulate_grad_hooks)


def has_gradient_hooks(*tensors: Tensor) -> bool:
    return any(map(_TENSOR_HOOKS, tensors)) or any(map(_ACCUMULATION_HOOKS, tensors))


_TENSOR_HOOKS, _ACCUMULATION_HOOKS = map(operator.attrgetter, ("_backward_hooks", "_post_accumulate_grad_hooks"))
