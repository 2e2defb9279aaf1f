"""The settings that are one line of stock PyTorch."""

from collections.abc import Iterator

from ..analysis.patterns.apex_uses import apex_calls
from ..findings import Finding
from ..header import configure_anchor
from .context import Context


def _line(context: Context, rule: str, statement: str, message: str) -> Iterator[Finding]:
    entry, anchor = context.project.entry, configure_anchor(context.analysis)
    if statement not in entry.text and context.is_on(rule, entry, anchor):
        context.add(entry, f"{context.torch(entry)}.{statement}")
    yield Finding(entry, anchor, message)


def find_tf32(context: Context) -> Iterator[Finding]:
    if context.options.tf32:
        yield from _line(context, "tf32", 'set_float32_matmul_precision("high")', "fp32 matrix products use TF32")


def find_cudnn_benchmark(context: Context) -> Iterator[Finding]:
    if context.options.cudnn_benchmark:
        yield from _line(context, "convolutions", "backends.cudnn.benchmark = True", "cuDNN times its algorithms")


def find_apex(context: Context) -> Iterator[Finding]:
    for source, call, name in apex_calls(context.project):
        yield Finding(
            source, call, f"left alone: replacing {name} takes autohalf's runtime, so drop --plain", declined=True
        )
