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
    options = context.options
    for driver in context.analysis.drivers if options.precision or options.compile != "off" else ():
        source, call = _holder_of_options(context, driver)
        given = {keyword.arg for keyword in call.keywords} if call else {None}
        wanted = _options(context, driver, source) if call and context.is_on("framework-options", source, call) else {}
        wanted = {name: value for name, value in wanted.items() if name not in given}
        if "torch_compile" in wanted and _sees_wrapped_model(context, driver):
            del wanted["torch_compile"]
            reason = "the script would see `_orig_mod.` in the names of the parameters"
            yield Finding(driver.source, driver.call, f"nothing is compiled: {reason}", declined=True)
        if (
            call is None
            or given & _OWN
            or (driver.kind == "Lightning" and last_name(call.func) not in ("Trainer", "Fabric"))
        ):
            reason = f"the precision of {driver.kind} is set already, or comes from parsed arguments; set it there"
            yield Finding(driver.source, driver.call, f"left alone: {reason}", declined=True)
        elif obstacle := _obstacle(context, driver, source, call):
            yield Finding(source, call, f"left alone: {obstacle}", declined=True)
        elif options.dtype == "fp16" and context.analysis.fp16_hazard:
            yield Finding(source, call, f"stays in fp32: {context.analysis.fp16_hazard}", declined=True)
        elif wanted:
            yield Finding(
                source, call, f"{driver.kind} gets {', '.join(wanted)}", edits.add_keywords(source, call, wanted)
            )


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


def _options(context: Context, driver: Driver, source: Source) -> dict[str, str]:
    dtype, found = context.options.dtype, {}
    torch = context.torch(source) if dtype == "auto" else ""
    has_bf16 = f"{torch}.cuda.is_available() and {torch}.cuda.get_device_capability()[0] >= 8"
    if context.options.precision and driver.kind == "Lightning":
        named = {"bf16": '"bf16-mixed"', "fp16": '"16-mixed"'}
        found["precision"] = named.get(dtype) or f'"bf16-mixed" if {has_bf16} else "32-true"'
    elif context.options.precision and driver.kind == "Accelerate":
        found["mixed_precision"] = f'"bf16" if {has_bf16} else "no"' if dtype == "auto" else f'"{dtype}"'
    elif context.options.precision:
        found["fp16" if dtype == "fp16" else "bf16"] = has_bf16 if dtype == "auto" else "True"
    if context.options.compile != "off" and driver.kind == "the Hugging Face Trainer":
        found["torch_compile"] = "True"
    return found
