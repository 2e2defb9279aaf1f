"""Guesses which local files a project loads by a computed name."""

import ast
import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path

from autohalf_rules.analysis.source import Source, last_name

MOST_CONFIGURATIONS, LARGEST_CONFIGURATION = 300, 100_000
_TARGET = re.compile(rb"""^[ \t-]*(?:_target_|class_path):[ \t]*["']?([\w.]+)""", re.MULTILINE)


def computed_modules(source: Source) -> Iterator[tuple[str, int]]:
    """Patterns such as `models.*_model`, with their lines. One without a fixed package could be anything."""
    calls = [call for call in source.all(ast.Call) if last_name(call.func) in ("import_module", "__import__")]
    assigned = {n.targets[0].id: n.value for n in source.all(ast.Assign) if isinstance(n.targets[0], ast.Name)}
    for call in (call for call in calls if call.args):
        given = call.args[0]
        pattern = re.sub(r"\*+", "*", _pattern(assigned.get(given.id, given) if isinstance(given, ast.Name) else given))
        if re.fullmatch(r"\w+|(\.|\w+\.)[\w.*]+", pattern):
            yield pattern, call.lineno


def _pattern(node: ast.expr) -> str:
    match node:
        case ast.Constant(str() as text):
            return text
        case ast.JoinedStr(parts):
            return "".join(map(_pattern, parts))
        case ast.BinOp(left, ast.Add(), right):
            return _pattern(left) + _pattern(right)
        case ast.BinOp(ast.Constant(str() as text), ast.Mod()) | ast.Call(
            ast.Attribute(ast.Constant(str() as text), "format")
        ):
            return re.sub(r"%s|\{\w*\}", "*", text)
    return "*"


def configured_modules(root: Path) -> set[str]:
    """The modules of the classes that Hydra's and Lightning's YAML files name."""
    found = set()
    for path in itertools.islice(_configurations(root), MOST_CONFIGURATIONS):
        try:
            with open(path, "rb") as file:
                found |= {
                    name.decode().rpartition(".")[0] for name in _TARGET.findall(file.read(LARGEST_CONFIGURATION))
                }
        except OSError:
            continue
    return {name for name in found if re.fullmatch(r"\w+(\.\w+)*", name)}


def _configurations(root: Path) -> Iterator[str]:
    for folder, children, names in os.walk(root):
        # Data folders are large, so only those that sound like configuration are entered below the second level.
        depth, is_configuration = len(Path(folder).relative_to(root).parts), "conf" in folder[len(str(root)) :]
        children[:] = sorted(c for c in children if c[0] != "." and (is_configuration or "conf" in c or depth < 1))
        yield from (os.path.join(folder, name) for name in sorted(names) if name.endswith((".yaml", ".yml")))
