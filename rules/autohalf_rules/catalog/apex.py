"""Moves a script from NVIDIA's apex, whose amp is gone, to autohalf's stand-ins.

    from autohalf.apex import amp    # was from apex import amp

The calls stay as they are and keep their arithmetic: FusedAdam is AdamW without decay by default. A literal opt_level
becomes the default level. An import that falls back to a class of the same name is left alone, since the script runs
either way and the two classes may differ.
"""

import ast
from collections.abc import Iterator

from .. import edits
from ..analysis import Analysis
from ..analysis.patterns.apex_uses import apex_calls, is_replaced
from ..analysis.source import Source
from ..findings import Finding, Options, Rule

OURS = "autohalf.apex"


def find(analysis: Analysis, options: Options) -> Iterator[Finding]:
    for source in (source for source in analysis.project.sources.values() if "apex" in source.text):
        for statement in (*source.all(ast.Import), *source.all(ast.ImportFrom)):
            yield from _examine(source, statement)  # type: ignore[arg-type]
    for source, call, name in apex_calls(analysis.project):
        if not is_replaced(name):
            yield Finding(source, call, f"{name} has no replacement, so this call still needs apex", declined=True)
        elif name.endswith((".FP16_Optimizer", ".network_to_half")):
            yield Finding(source, call, "a model that the script puts in fp16 keeps that precision", declined=True)


def _examine(source: Source, statement: ast.Import | ast.ImportFrom) -> Iterator[Finding]:
    is_from = isinstance(statement, ast.ImportFrom)
    prefix = f"{'.' * statement.level}{statement.module}." if isinstance(statement, ast.ImportFrom) else ""
    names = [prefix + alias.name for alias in statement.names]
    if any(f"{name}.".startswith(f"{OURS}.") for name in names):
        yield Finding(source, statement, "runs without apex", undo=_respelled(source, statement, is_from, back=True))
    elif names := [name for name in names if name.partition(".")[0] == "apex"]:
        if lacking := next((name for name in names if not is_replaced(name)), None):
            yield Finding(source, statement, f"left alone: {lacking} has no replacement", declined=True)
        elif _has_replacement_of_its_own(source, statement):
            yield Finding(source, statement, "left alone: the script has its own replacement for it", declined=True)
        else:
            yield Finding(source, statement, "runs without apex", _respelled(source, statement, is_from, back=False))


def _respelled(source: Source, statement: ast.Import | ast.ImportFrom, is_from: bool, *, back: bool) -> edits.Edit:
    old, new = (OURS, "apex") if back else ("apex", OURS)
    if is_from:
        return edits.Edit(*source.span(statement), lambda text: text.replace(old, new, 1))
    spelled = []
    for alias in statement.names:
        name, bound = alias.name, alias.asname
        if f"{name}.".startswith(f"{old}."):
            name, bound = (new + name[len(old) :], bound) if bound else (new, "apex")
        spelled.append(name if bound in (None, name) else f"{name} as {bound}")
    return edits.replace(*source.span(statement), f"import {', '.join(spelled)}")


def _has_replacement_of_its_own(source: Source, statement: ast.Import | ast.ImportFrom) -> bool:
    attempt = source.parent[statement]
    if not isinstance(attempt, ast.Try) or statement not in attempt.body:
        return False
    replaced = set()
    for fallback in (inner for handler in attempt.handlers for inner in handler.body):
        match fallback:
            case ast.Import(aliases) | ast.ImportFrom(_, aliases):
                replaced |= {alias.asname or alias.name for alias in aliases}
            case ast.ClassDef(name) | ast.FunctionDef(name):
                replaced.add(name)
            case ast.Assign([ast.Name(name)], value) if not isinstance(value, ast.Constant):
                replaced.add(name)
    imported = [a for inner in attempt.body if isinstance(inner, ast.Import | ast.ImportFrom) for a in inner.names]
    return all((alias.asname or alias.name) in replaced for alias in imported)


RULE = Rule("apex", __doc__, find, needs_import=False)
