"""The frameworks' precision and compiling, as literal options."""

import ast
from collections.abc import Iterator

from .. import edits
from ..analysis.frameworks import Driver
from ..analysis.origins import origins
from ..analysis.source import Source, last_name
from ..findings import Finding
from .context import Context

_OWN = {"precision", "mixed_precision", "bf16", "fp16", "deepspeed", None}


def find(context: Context) -> Iterator[Finding]:
    options = context.options
    for driver in context.analysis.drivers if options.precision or options.compile != "off" else ():
        source, call = _holder_of_options(context, driver)
        given = {keyword.arg for keyword in call.keywords} if call else {None}
        wanted = _options(context, driver, source) if call and context.is_on("framework-options", source, call) else {}
        wanted = {name: value for name, value in wanted.items() if name not in given}
        if (
            call is None
            or given & _OWN
            or (driver.kind == "Lightning" and last_name(call.func) not in ("Trainer", "Fabric"))
        ):
            reason = f"the precision of {driver.kind} is set already, or comes from parsed arguments; set it there"
            yield Finding(driver.source, driver.call, f"left alone: {reason}", declined=True)
        elif options.dtype == "fp16" and context.analysis.fp16_hazard:
            yield Finding(source, call, f"stays in fp32: {context.analysis.fp16_hazard}", declined=True)
        elif wanted:
            yield Finding(
                source, call, f"{driver.kind} gets {', '.join(wanted)}", edits.add_keywords(source, call, wanted)
            )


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
    if context.options.compile != "off" and driver.kind != "Lightning":
        found |= {"dynamo_backend": '"inductor"'} if driver.kind == "Accelerate" else {"torch_compile": "True"}
    return found
