"""The benchmarks need a GPU, so nothing else would notice that a name which they import has moved."""

import ast
import pkgutil

import pytest

from helpers import ROOT


@pytest.mark.parametrize("path", sorted((ROOT / "benchmarks").glob("*.py")), ids=lambda path: path.stem)
def test_what_a_benchmark_imports_from_autohalf_exists(path):
    imports = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)]
    for node in (node for node in imports if node.module.startswith("autohalf")):
        assert all(pkgutil.resolve_name(f"{node.module}.{name.name}") is not None for name in node.names)
