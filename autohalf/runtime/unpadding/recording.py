"""Traces a graph of torch.compile's again, down to ATen ops, with autocast's casts written out and no op in place.

In inference mode, an op such as `linear`, `dropout` or attention reaches a dispatch mode whole, after autocast.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from ..core import torch_private
from ..core.autocast_state import autocast_dtype
from ..core.autograd_graph import ancestry
from . import spellings
from .op_graph import OpGraph, aten, is_from_data, name_of, value_of
from .sizes import NotUnpadded

_STATISTICS = ("batch_norm", "instance_norm", "native_batch_norm")  # their schemas do not tell that they write
_BEYOND_VALUES = ("requires_grad_", "register_hook", "retain_grad", "as_strided", "backward", "grad")


def record(traced: fx.GraphModule, inputs: Sequence[Any]) -> OpGraph:
    """Call it inside `torch_private.faking()` and inference mode."""
    recorder = _Recorder()
    examples = map(torch_private.example_value, traced.graph.find_nodes(op="placeholder"))
    given = [recorder.add_input(example, real) for example, real in zip(examples, inputs, strict=True)]
    interpreter = _Interpreter(traced, recorder)
    try:
        with recorder:
            results = interpreter.run(*given)
    finally:
        interpreter.leave_blocks()
    _check_for_own_backward(traced)
    recorder.ops.outputs = [recorder.output_for(result) for result in results]
    return recorder.ops


class _Interpreter(fx.Interpreter):
    def __init__(self, traced: fx.GraphModule, recorder: "_Recorder") -> None:
        super().__init__(traced)
        self.extra_traceback, self._recorder = False, recorder
        self._left = iter(traced.graph.nodes)

    def leave_blocks(self) -> None:
        """Runs the ops without tensors that an error has cut off. An autocast left open would keep stale weights."""
        for node in self._left:
            given = (self.env.get(operand, torch.empty(0)) for operand in node.all_input_nodes)
            is_switch = node.op == "call_function" and torch_private.example_value(node) is None
            if is_switch and not any(isinstance(value, Tensor) for value in given) and not _is_grad_mode(node):
                with contextlib.suppress(Exception):
                    self.env[node] = super().run_node(node)

    def run_node(self, node: fx.Node) -> Any:
        next(self._left)
        name, example = _name(node), torch_private.example_value(node)
        if _is_grad_mode(node):
            before, setting = self._recorder.with_gradients, self.fetch_args_kwargs_from_env(node)[0]
            self._recorder.with_gradients = all(setting) != (name == "_enter_inference_mode")
            return before  # which is what leaving inference mode is given
        if "checkpoint" in name and torch_private.is_higher_order(node.target):
            raise NotUnpadded("it uses gradient checkpointing, which --no-checkpointing would switch off")
        is_opaque = node.op in ("call_module", "get_attr") or torch_private.is_higher_order(node.target)
        if node.op == "get_attr" and isinstance(self.fetch_attr(str(node.target)), fx.GraphModule):
            return None  # the op that runs it is refused
        if node.op != "placeholder" and (is_opaque or name in _BEYOND_VALUES):
            raise NotUnpadded(f"it runs {name}, which cannot be looked into")
        self._recorder.under_autocast = isinstance(example, Tensor) and bool(autocast_dtype(example.device.type))
        result = super().run_node(node)
        if isinstance(example, Tensor) and result.dtype != example.dtype:
            raise NotUnpadded(f"autocast changes the dtype inside {name}")
        return result


def _name(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target))


def _is_grad_mode(node: fx.Node) -> bool:
    return _name(node) in ("_set_grad_enabled", "_enter_inference_mode", "_exit_inference_mode")


def _check_for_own_backward(traced: fx.GraphModule) -> None:
    """Only the forward of an autograd Function would be recorded."""
    results = map(torch_private.example_value, traced.graph.output_node().all_input_nodes)
    for function in ancestry([result for result in results if getattr(result, "grad_fn", None)]).functions:
        raise NotUnpadded(f"it runs {function.__name__}, which has a backward of its own")


class _Recorder(torch_private.DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.ops, self.with_gradients, self.under_autocast = OpGraph(), True, False
        self._nodes: dict[int, tuple[Tensor, fx.Node]] = {}  # holding a tensor keeps its id from being reused
        self._aliases: dict[int, list[Tensor]] = {}  # by storage
        self._views: dict[int, tuple[Tensor, fx.Node]] = {}  # the tensor that each is a view of, and that op
        self._given: set[int] = set()  # the inputs' storages

    def add_input(self, example: Any, real: Any) -> Any:
        if not isinstance(example, Tensor):
            self.ops.add_input(example, is_data=True)
            return example
        if not torch_private.is_fake(example) or example.layout != torch.strided:
            raise NotUnpadded("it is given a sparse tensor, or a subclass of Tensor")
        tensor = torch.empty_strided(example.shape, example.stride(), dtype=example.dtype, device=example.device)
        # The 16-bit copy of a weight comes as a fake tensor.
        is_weight = isinstance(real, nn.Parameter) or torch_private.is_fake(real) or example.requires_grad
        self._bind(tensor, self.ops.add_input(tensor, is_data=not is_weight))
        self._given.add(torch_private.storage_key(tensor))
        return tensor

    def output_for(self, result: Any) -> Any:
        node = self._node_of(result)
        if not isinstance(result, Tensor) or torch_private.storage_key(result) in self._given or not is_from_data(node):
            return node
        copy = self.ops.graph.call_function(aten.clone.default, (node,))  # equal ones would be one tensor
        copy.meta.update(node.meta)
        return copy

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs, schema, name = kwargs or {}, torch_private.schema_of(op), name_of(op)
        if name == "lift_fresh":
            return self._constant(op(*args), args[0])
        defaults = [formal.default_value for formal in schema.arguments[len(args) :] if not formal.kwarg_only]
        if op in spellings.LOSSES and args[0].element_size() < 4 and self.under_autocast:  # which upcasts inside it
            args = (self.__torch_dispatch__(aten.to.dtype, types, (args[0], torch.float32)), *args[1:])
        if name in _STATISTICS or name in ("item", "_local_scalar_dense"):
            raise NotUnpadded(f"it runs {name}, which depends on the whole batch")
        if name == "dropout" and not (args[1] and args[2]):
            return args[0]  # as the real op does, where a fake one copies
        if name == "broadcast_tensors":
            shape = op(*args)[0].shape
            return [self.__torch_dispatch__(aten.expand.default, types, (part, shape)) for part in args[0]]
        if name == "_assert_async":
            raise NotUnpadded("it asserts something about a tensor's values")
        if name == "detach_" and torch_private.storage_key(args[0]) not in self._given:  # as `torch.tensor` does
            if not is_from_data(node := self._node_of(args[0])):
                self._views.pop(id(args[0]), None)
                self._bind(args[0], self.ops.add(aten.detach.default, (node,), value=args[0]))
            return args[0]
        result = op(*args, **kwargs)
        if not schema.is_mutable and not any(isinstance(leaf, Tensor) for leaf in torch_private.tree_leaves(result)):
            return result
        nodes, named = fx.node.map_aggregate(((*args, *defaults), kwargs), self._node_of)
        if schema.is_mutable:
            self._write(op, args[0], nodes, dict(named))
        elif not (args and result is args[0]):
            self._note(result, spellings.add(self.ops, op, nodes, dict(named), result), args[0] if args else None)
        return result

    def _constant(self, fake: Tensor, real: Tensor) -> Tensor:
        with torch_private.outside_all_modes(), torch.inference_mode(False):  # autograd may have to save it
            number, real = real.item() if real.numel() == 1 else None, real.clone()
        self._bind(
            fake, self.ops.add_constant(fake, real) if number is None else spellings.full(self.ops, number, fake)
        )
        return fake

    def _node_of(self, value: Any) -> Any:
        if isinstance(value, Tensor) and id(value) not in self._nodes:
            raise NotUnpadded("it writes to a tensor, and reads that through another view")
        return self._nodes[id(value)][1] if isinstance(value, Tensor) else value

    def _note(self, result: Any, node: fx.Node, source: Any) -> None:
        if not isinstance(result, Tensor):
            for place, part in enumerate(result):
                if part is not None:
                    self._note(part, spellings.part_of(self.ops, node, place), None)
            return
        if isinstance(source, Tensor) and torch_private.storage_key(source) == torch_private.storage_key(result):
            self._views[id(result)] = source, node
        is_detached = not self.with_gradients and not is_from_data(node)
        self._bind(result, self.ops.add(aten.detach.default, (node,), value=result) if is_detached else node)

    def _bind(self, tensor: Tensor, node: fx.Node) -> None:
        self._nodes[id(tensor)] = tensor, node
        self._aliases.setdefault(torch_private.storage_key(tensor), []).append(tensor)

    def _write(self, op: Any, tensor: Any, args: tuple, kwargs: dict) -> None:
        """The op makes a new tensor instead, which takes the place of this one and of those that it is a view of."""
        formals, name = torch_private.schema_of(op).arguments, name_of(op)
        written = [formal.name for formal in formals if formal.alias_info and formal.alias_info.is_write]
        if written != [formals[0].name] or not isinstance(tensor, Tensor) or torch.Tag.inplace_view in op.tags:
            raise NotUnpadded(f"it runs {name} in place")
        if (storage := torch_private.storage_key(tensor)) in self._given:
            raise NotUnpadded("it writes to an argument or a buffer, as running statistics do")
        if not self.with_gradients and not is_from_data(args[0]) and args[0].target is not aten.detach.default:
            raise NotUnpadded(f"it runs {name} in place, unseen by autograd")
        node = self._out_of_place(op, args, kwargs)
        if not self.with_gradients and not is_from_data(node):
            node = self.ops.call(aten.detach.default, node)
        renewed = [(tensor, node)]
        while (view := self._views.get(id(tensor))) and (whole := self._with_part(*view, node)) is not None:
            renewed.append((tensor := view[0], node := whole))
        for alias in self._aliases[storage]:  # they are kept alive there
            self._nodes.pop(id(alias), None)
        for alias, node in renewed:
            self._nodes[id(alias)] = alias, node

    def _out_of_place(self, op: Any, args: tuple, kwargs: dict) -> fx.Node:
        before, name = value_of(args[0]), name_of(op).removesuffix("_")
        twin = getattr(getattr(aten, name, None), op.__name__.rpartition(".")[2], None)
        if twin is None or (torch.Tag.pointwise not in twin.tags and name not in ("masked_fill", "dropout")):
            return self.ops.call(_on_a_copy, op, *args, **kwargs)
        node = self.ops.call(twin, *args, **kwargs)
        return node if value_of(node).dtype == before.dtype else self.ops.call(aten.to.dtype, node, before.dtype)

    def _with_part(self, whole: Tensor, view: Any, part: fx.Node) -> fx.Node | None:
        if id(whole) not in self._nodes:
            return None
        if view.target is aten.reshape.default:
            return self.ops.call(aten.reshape.default, part, list(whole.shape))
        scatters = {aten.slice.Tensor: aten.slice_scatter.default, aten.select.int: aten.select_scatter.default}
        scatter = scatters.get(view.target)
        return self.ops.call(scatter, self._node_of(whole), part, *view.args[1:]) if scatter else None


def _on_a_copy(op: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return op(tensor.clone(), *args, **kwargs)
