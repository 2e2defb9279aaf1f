"""What a call gives: it steps into the project's own functions and models, and looks up the rules for others."""

import ast
import re
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

from ..source import Source, last_name
from . import tensor_ops
from .objects import Class, Criterion, Instance, Routine, method
from .tensor_ops import Op
from .values import SHARED, VARIES, Form, Value, either, element, flattened, keyed, many

if TYPE_CHECKING:
    from .flow import Flow

_HANDING_ON = frozenset({
    "tqdm", "iter", "cycle", "islice", "list", "tuple", "reversed", "sorted", "values", "sharded", "deepcopy",
    "compile", "attach", "DataParallel", "ModuleList", "ModuleDict", "eval", "train", "apply",
})  # fmt: skip
_MOVES = ("to", "cuda", "cpu", "float", "double")
_ADDING = ("append", "extend", "add_module", "update")


def evaluate_call(flow: "Flow", source: Source, node: ast.Call) -> Value:
    func, names = node.func, flow.project.full_names(source, node.func)
    op = Op(source, node, names[0].rpartition(".")[2] if names else last_name(func) or "")
    is_method = isinstance(func, ast.Attribute) and not flow.project.meanings(source, func)
    owner = flow.value_of(source, func.value) if is_method else SHARED  # type: ignore[attr-defined]
    callee = flow.member(source, func, owner) if is_method else flow.value_of(source, func)  # type: ignore[arg-type]
    for given in node.args:
        value = flow.value_of(source, given)
        op.args += (value.items or [value]) if isinstance(given, ast.Starred) else [value]
    op.options = {given.arg or "**": flow.value_of(source, given.value) for given in node.keywords}
    if node in flow.backward_sites:
        return flow.backward(op.args[0] if flow.backward_sites[node].converted else owner)
    if op.name == "checkpoint" and op.args:
        callee, op.args = op.args[0], op.args[1:]
    if callee.objects:
        return _call(flow, callee, op)
    if op.name == "scale" and is_method and len(op.args) == 1 and not owner.is_own:  # a GradScaler's
        return op.args[0]
    if op.name == "step":
        flow.decide(op, *op.operands)
    is_followed = owner.is_own or owner.growth is None or owner.objects or owner.items is not None
    if is_method and (is_followed or op.name.endswith("_")):
        return _of_method(flow, op, owner, func)  # type: ignore[arg-type]
    if names:
        return _of_library(op, names[0])
    if is_method and op.name in _MOVES:
        return owner.but(constant=VARIES)
    return tensor_ops.each_by_itself(op)  # as a library's module does


def _call(flow: "Flow", callee: Value, op: Op) -> Value:
    if callee.form is not Form.CHAIN:
        return either([_call_object(flow, each, op) for each in callee.objects])
    for each in callee.objects:
        op = Op(op.source, op.node, op.name, [_call_object(flow, each, op)])
    return op.args[0]


def _call_object(flow: "Flow", callee: Any, op: Op) -> Value:
    if isinstance(callee, Criterion):
        with_weights = Op(op.source, op.node, callee.name, [*op.args, *callee.weights], op.options)
        return tensor_ops.loss(with_weights, callee.reduction)
    if isinstance(callee, Class):
        return construct(flow, callee, op)
    if isinstance(callee, Instance):
        found = method(flow.project, [callee.cls], "__call__", callee)
        if found is None and any(value.is_own for value in op.operands):  # an evaluation is the same on every rank
            found = method(flow.project, [callee.cls], "forward", callee)
        callee = found
    return run(flow, callee, op) if callee else tensor_ops.each_by_itself(op)


def construct(flow: "Flow", cls: Class, op: Op) -> Value:
    instance = Instance(cls, op.node)
    if initialiser := method(flow.project, [cls], "__init__", instance):
        run(flow, initialiser, op)
        return Value(objects=(instance,))
    fields = [last_name(line.target) for line in cls.node.body if isinstance(line, ast.AnnAssign)]
    for name, value in [*zip(fields, op.args, strict=False), *op.options.items()]:  # of a dataclass
        flow.store[instance, name] = value
    return Value(objects=(instance,))


def run(flow: "Flow", routine: Routine, op: Op) -> Value:
    if not flow.may_enter(routine.node):
        return tensor_ops.each_by_itself(op).but(axis=None, growth=None)
    signature, source = routine.node.args, routine.source
    positional = [*signature.posonlyargs, *signature.args]
    is_bound = routine.owner is not None and not routine.is_decorated("staticmethod")
    given = [Value(objects=(routine.owner,))] * is_bound + op.args
    defaults = dict(zip(reversed(positional), reversed(signature.defaults), strict=False))
    defaults |= {name: value for name, value in zip(signature.kwonlyargs, signature.kw_defaults, strict=True) if value}
    values: dict[Hashable, Value] = dict(zip(positional, given, strict=False))
    for parameter in (*positional[len(given) :], *signature.kwonlyargs):
        if parameter.arg in op.options:
            values[parameter] = op.options[parameter.arg]
        elif "**" in op.options:
            values[parameter] = element(op.options["**"])
        else:
            values[parameter] = flow.value_of(source, defaults[parameter]) if parameter in defaults else SHARED
    if signature.vararg:
        values[signature.vararg] = Value(items=tuple(given[len(positional) :]))
    if signature.kwarg:
        values[signature.kwarg] = many(either(op.options.values()).but(constant=VARIES))
    return flow.enter(routine, {parameter.arg: value for parameter, value in values.items()})  # type: ignore[attr-defined]


def _of_method(flow: "Flow", op: Op, owner: Value, func: ast.Attribute) -> Value:
    if op.name == "update" and owner.keys is not None and all(given.keys is not None for given in op.args):
        given = op.args[0].entries if op.args else {}
        flow.assign(op.source, func.value, keyed(owner.entries | given | op.options))
        return SHARED
    if op.name in ("get", "pop") and op.constant(0) in owner.entries:
        return owner.entries[op.constant(0)]
    if op.name in _ADDING and not owner.is_own:
        added = [element(value) if op.name == "extend" else value for value in (*op.args, *op.options.values())]
        if owner.items is not None:
            flow.assign(op.source, func.value, many(either([*owner.items, *added])))
        return SHARED
    if op.name in _HANDING_ON or (op.name in _MOVES and (owner.objects or owner.form is Form.BATCH)):
        return owner
    if op.name == "items":
        return many(Value(items=(SHARED, element(owner))))
    if op.name in ("get", "pop"):
        return element(owner) if owner.items is not None or owner.form is Form.BATCH else owner
    if owner.objects:  # a library's layer, or a method that the model inherits
        is_layer = any((each, op.name) in flow.store for each in owner.objects)
        return tensor_ops.each_by_itself(op) if is_layer else tensor_ops.each_by_itself(op).but(axis=None)
    is_in_place = op.name.endswith("_") and not op.name.endswith("__")
    result = tensor_ops.apply(Op(op.source, op.node, op.name.removesuffix("_"), [owner, *op.args], op.options))
    if is_in_place:
        flow.write(op, func.value, result)
    return result


def _of_library(op: Op, full_name: str) -> Value:
    first, package = op.args[0] if op.args else SHARED, full_name.partition(".")[0]
    if op.name in _HANDING_ON:
        return first
    if not op.args and re.fullmatch(r"dict|OrderedDict|SimpleNamespace|\w+Output\w*", op.name):
        return keyed({VARIES if name == "**" else name: value for name, value in op.options.items()})
    if op.name == "Sequential":
        return Value(objects=tuple(each for part in op.args for each in flattened(part).objects), form=Form.CHAIN)
    if full_name.startswith("torch.nn.") and op.name.endswith("Loss"):
        return Value(objects=(Criterion(op.name, _reduction(op), tuple(each for each in op.operands if each.is_own)),))
    if full_name.startswith(("torch.nn.functional.", "autohalf.")) and _is_loss(op.name):
        return tensor_ops.loss(op, _reduction(op))
    if package == "builtins" and op.name in ("enumerate", "zip"):
        return many(Value(items=(SHARED, element(first)) if op.name == "enumerate" else tuple(map(element, op.args))))
    if package == "builtins" and op.name in ("next", "sum"):
        return element(first).but(constant=VARIES) if op.name == "sum" else element(first)
    if op.name == "len" and first.items is not None:
        return SHARED
    result = tensor_ops.apply(op)
    return result if package in ("torch", "builtins", "autohalf", "numpy") else result.but(axis=None)


def _is_loss(name: str) -> bool:
    return name.endswith("_loss") or "cross_entropy" in name or name == "kl_div"


def _reduction(op: Op) -> Any:
    if op.options.keys() & {"reduce", "**"}:
        return VARIES
    if "size_average" in op.options:
        return {True: "mean", False: "sum"}.get(op.options["size_average"].constant, VARIES)
    return op.options["reduction"].constant if "reduction" in op.options else "mean"
