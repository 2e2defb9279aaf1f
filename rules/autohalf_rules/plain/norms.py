"""torch's own LayerNorm and RMSNorm in place of a hand-written `forward`."""

import ast
from collections.abc import Iterator

from .. import edits
from ..analysis import trees
from ..analysis.patterns.norm_algebra import recognise
from ..analysis.source import last_name
from ..findings import Finding
from .context import Context


def find(context: Context) -> Iterator[Finding]:
    for source in context.project.sources.values():
        for cls in source.all(ast.ClassDef):
            forward = next((f for f in cls.body if isinstance(f, ast.FunctionDef) and f.name == "forward"), None)
            if not forward or not (norm := recognise(context.project, source, cls, forward)):
                continue
            body = forward.body[ast.get_docstring(forward) is not None :]
            if not all(_is_a_vector(cls, name) for name in (norm.weight, norm.bias) if name) or not source.starts_line(
                body[0]
            ):
                yield Finding(
                    source, forward, f"{cls.name} is left alone: its weights may not be vectors", declined=True
                )
            elif context.is_on("fused-norm", source, forward):
                own, x = (argument.arg for argument in forward.args.args[:2])
                values = [norm.weight, *[norm.bias] * norm.centre, norm.eps]
                given = ", ".join(f"{own}.{value}" if isinstance(value, str) else repr(value) for value in values)
                function = f"{context.torch(source)}.nn.functional.{'layer_norm' if norm.centre else 'rms_norm'}"
                edit = edits.replace(
                    source.span(body[0])[0],
                    source.span(body[-1])[1],
                    f"return {function}({x}, {x}.shape[-1:], {given})",
                )
                yield Finding(source, forward, f"{cls.name} calls torch's own kernel", edit)


def _is_a_vector(cls: ast.ClassDef, name: str) -> bool:
    values = [n.value for n in trees.walk(cls) if isinstance(n, ast.Assign) and last_name(n.targets[0]) == name]
    for value in values:
        match value:
            case ast.Call(_, [ast.Call(maker, [ast.Name() | ast.Attribute() as size]), *_]) if last_name(maker) in (
                "ones",
                "zeros",
            ):
                if "shape" in (last_name(size) or ""):
                    return False
            case _:
                return False
    return bool(values)
