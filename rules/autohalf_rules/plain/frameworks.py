"""The frameworks' precision and compiling, as literal options."""

import ast
import re
from collections.abc import Iterator

from .. import edits
from ..analysis.frameworks import Driver
from ..analysis.origins import origins
from ..analysis.project import Binding
from ..analysis.source import Source, last_name
from ..findings import Finding
from .context import Context

_OWN = {"precision", "mixed_precision", "bf16", "fp16", "deepspeed", "deepspeed_plugin", "deepspeed_plugins", None}
_CONSTRUCTORS = ("__new__", "__init__", "__post_init__")
_READS_NAMES = re.compile(r"\b(named_(parameters|modules|buffers|children)|state_dict)\(")


def find(context: Context) -> Iterator[Finding]:
    for driver in context.analysis.drivers:
        source, call = _holder_of_options(context, driver)
        is_on = call is not None and context.is_on("framework-options", source, call)
        wanted: dict[str, str] = {}
        if context.options.precision and (refusal := _why_precision_stays(context, driver, source, call)):
            yield Finding(driver.source, driver.call, refusal, declined=True)
        elif context.options.precision and is_on:
            wanted |= _precision(context, driver, source)
        if call and is_on and compiles_by_option(context, driver):
            wanted["torch_compile"] = "True"
            wanted |= {"torch_compile_mode": '"reduce-overhead"'} if context.options.graphs else {}
        if call and (wanted := {name: value for name, value in wanted.items() if name not in _keywords(call)}):
            edit = edits.add_keywords(source, call, wanted)
            yield Finding(source, call, f"{driver.kind} gets {', '.join(wanted)}", edit)


def compiles_by_option(context: Context, driver: Driver) -> bool:
    if context.options.compile == "off" or driver.kind != "the Hugging Face Trainer":
        return False
    source, call = _holder_of_options(context, driver)
    if call is None or None in _keywords(call) or _has_own_constructor(context, source, call.func):
        return False
    return not _sees_wrapped_model(context, driver)


def is_method_of_a_trainer(context: Context, source: Source, call: ast.Call) -> bool:
    made = [driver.call for driver in context.analysis.drivers]
    owners = origins(context.project, source, call.func.value) if isinstance(call.func, ast.Attribute) else []
    return any(owner in made for _, owner in owners)


def _keywords(call: ast.Call) -> set[str | None]:
    return {keyword.arg for keyword in call.keywords}


def _why_precision_stays(context: Context, driver: Driver, source: Source, call: ast.Call | None) -> str | None:
    is_made_indirectly = driver.kind == "Lightning" and call and last_name(call.func) not in ("Trainer", "Fabric")
    if call is None or _keywords(call) & _OWN or is_made_indirectly:
        return (
            f"left alone: the precision of {driver.kind} is set already, or comes from parsed arguments; set it there"
        )
    if obstacle := _obstacle(context, driver, source, call):
        return f"left alone: {obstacle}"
    hazard = context.analysis.fp16_hazard if context.options.dtype == "fp16" else None
    return hazard and f"stays in fp32: {hazard}"


def lightning_may_clip(context: Context) -> bool:
    """Unless every Trainer is in sight with all its options. In mixed precision, it raises for a fused optimizer."""
    project = context.project
    text = "\n".join(source.text for source in project.sources.values())
    if "gradient_clip_val" in text:
        return True
    if not re.search(r"^\s*(from|import)\s.*lightning", text, re.MULTILINE):
        return False
    drivers = [driver for driver in context.analysis.drivers if driver.kind == "Lightning"]
    return (
        not drivers
        or "clip_gradients" in text
        or not all(_shows_all_options(context, source, call) for source, call, _, _ in drivers)
    )


def _shows_all_options(context: Context, source: Source, call: ast.Call) -> bool:
    if any(name.endswith(".Fabric") for name in context.project.full_names(source, call.func)):
        return True  # it has no option that clips
    is_spelled_out = not call.args and all(keyword.arg for keyword in call.keywords)
    is_trainer = last_name(call.func) == "Trainer" and not _has_own_constructor(context, source, call.func)
    return is_trainer and is_spelled_out


def _obstacle(context: Context, driver: Driver, source: Source, call: ast.Call) -> str | None:
    if _has_own_constructor(context, source, call.func):
        return f"{last_name(call.func)} has a constructor of its own, which may not take the option"
    if driver.kind != "Lightning":
        return None
    if any(keyword.arg == "plugins" for keyword in call.keywords):
        return "one of its plugins may set the precision"
    fused = (keyword for _, made in context.project.calls for keyword in made.keywords if keyword.arg == "fused")
    if any(ast.unparse(keyword.value) not in ("False", "None") for keyword in fused) and lightning_may_clip(context):
        return "in mixed precision, Lightning does not clip for the script's fused optimizer"
    return None


def _own_classes(context: Context, source: Source, callee: ast.expr, depth: int = 0) -> Iterator[ast.ClassDef]:
    """The project's class of this name, and its bases in the project."""
    for meaning in context.project.meanings(source, callee) if depth < 8 else ():
        if isinstance(meaning, Binding) and isinstance(meaning.node, ast.ClassDef):
            yield meaning.node
            for base in meaning.node.bases:
                yield from _own_classes(context, meaning.source, base, depth + 1)


def _has_own_constructor(context: Context, source: Source, callee: ast.expr) -> bool:
    members = (member for cls in _own_classes(context, source, callee) for member in cls.body)
    return any(isinstance(member, ast.FunctionDef) and member.name in _CONSTRUCTORS for member in members)


def _sees_wrapped_model(context: Context, driver: Driver) -> bool:
    """The Trainer saves the model itself, but its methods get the compiled wrapper, and may hand it on."""
    text = "\n".join(source.text for source in context.project.sources.values())
    classes = _own_classes(context, driver.source, driver.call.func)
    has_methods = any(isinstance(member, ast.FunctionDef) for cls in classes for member in cls.body)
    return (has_methods or "model_wrapped" in text) and bool(_READS_NAMES.search(text))


def _holder_of_options(context: Context, driver: Driver) -> tuple[Source, ast.Call | None]:
    if driver.kind != "the Hugging Face Trainer":
        return driver.source, None if driver.call.args else driver.call
    given = [*driver.call.args[1:2], *(keyword.value for keyword in driver.call.keywords if keyword.arg == "args")]
    made = [origin for value in given for origin in origins(context.project, driver.source, value)]
    match made:
        case [(source, ast.Call(function) as call)] if (last_name(function) or "").endswith("TrainingArguments"):
            return source, call
    return driver.source, None


def _precision(context: Context, driver: Driver, source: Source) -> dict[str, str]:
    dtype = context.options.dtype
    torch = context.torch(source) if dtype == "auto" else ""
    has_bf16 = f"{torch}.cuda.is_available() and {torch}.cuda.get_device_capability()[0] >= 8"
    if driver.kind == "Lightning":
        named = {"bf16": '"bf16-mixed"', "fp16": '"16-mixed"'}
        return {"precision": named.get(dtype) or f'"bf16-mixed" if {has_bf16} else "32-true"'}
    if driver.kind == "Accelerate":
        return {"mixed_precision": f'"bf16" if {has_bf16} else "no"' if dtype == "auto" else f'"{dtype}"'}
    return {"fp16" if dtype == "fp16" else "bf16": has_bf16 if dtype == "auto" else "True"}
