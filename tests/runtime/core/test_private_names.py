"""Torch's private API is used in one package, and each use there has a test in a test_torch_private file."""

import ast
import functools
from pathlib import Path

import pytest
import torch
from torch import nn

from autohalf.runtime.core import torch_private
from helpers import ROOT

CONTRACTS = sorted(Path(__file__).parent.glob("test_torch_private*.py"))
CHECKS = ("lookups.py", "self_checks.py")  # these wrap nothing; see test_self_checks.py
HOME = sorted(path for path in Path(torch_private.__file__).resolve().parent.glob("*.py") if path.name not in CHECKS)


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name != "_"


@functools.cache
def private_members():
    """Those of the objects of torch's that the runtime handles. Source code does not show an object's type."""
    layer, loader = nn.LSTM(1, 1), torch.utils.data.DataLoader([0])
    objects = (
        layer,
        layer.bias_ih_l0,
        loader,
        iter(loader),
        torch.optim.Adam(layer.parameters()),
        torch.autograd.Function,
    )
    return {name for item in objects for name in dir(item) if is_private(name)} | {"_orig_mod", "_forward_cls"}


def private_uses(source):
    """Attributes of its own that a file assigns to `self` or defines are not torch's, whatever they are called."""
    nodes, from_torch, found = list(ast.walk(ast.parse(source))), set(), []
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    own |= {
        n.attr
        for n in nodes
        if isinstance(n, ast.Attribute) and isinstance(n.ctx, ast.Store) and ast.unparse(n.value) == "self"
    }
    for node in (node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)):
        for alias in node.names:
            path = ".".join(filter(None, [getattr(node, "module", None), alias.name])).split(".")
            if path[0] == "torch" and not getattr(node, "level", 0):
                from_torch.add(alias.asname or alias.name.partition(".")[0])
                found += [node] if any(map(is_private, path)) else []
    for node in nodes:
        if isinstance(node, ast.Attribute) and is_private(node.attr):
            owner = ast.unparse(node.value)
            is_own = owner == "self" and node.attr in own
            if owner.partition(".")[0] in from_torch or (node.attr in private_members() and not is_own):
                found.append(node)
        elif isinstance(node, ast.Constant) and isinstance(text := node.value, str):
            found += [node] if text in private_members() or text.startswith("torch._") else []
    return [f"{node.lineno}: {ast.unparse(node)}" for node in found]


@pytest.mark.parametrize(
    ("source", "is_use"),
    [
        ("import torch\ntorch._C.anything", True),
        ("import torch as t\nt.autograd._anything", True),
        ("import torch._dynamo", True),
        ("from torch.utils import _pytree", True),
        ("from torch.utils._pytree import tree_map", True),
        ("from torch import nn\nnn.modules.module._anything", True),
        ("module._modules", True),
        ("self._parameters", True),
        ("weights[0]._version", True),
        ("getattr(module, '_forward_hooks')", True),
        ("importlib.import_module('torch._inductor')", True),
        ("import torch\ntorch.__version__, torch.nn.Module  # not torch._C", False),
        ("self._modules = []\nself._modules.append(sys._getframe())", False),
    ],
)
def test_private_uses_are_recognised(source, is_use):
    assert bool(private_uses(source)) == is_use


def test_private_torch_names_are_used_in_one_place():
    sources = [path for folder in ("autohalf", "kernels") for path in (ROOT / folder).rglob("*.py")]
    uses = {path: private_uses(path.read_text(encoding="utf-8")) for path in sources}
    assert all(map(uses.pop, HOME))
    uses = {path: found for path, found in uses.items() if path.parent != HOME[0].parent}
    assert [f"{path.relative_to(ROOT)}:{use}" for path, found in uses.items() for use in found] == []


def test_every_wrapper_has_a_contract_test():
    body = [node for path in HOME for node in ast.parse(path.read_text()).body]
    defined = {node.name for node in body if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    defined |= {node.targets[0].id for node in body if isinstance(node, ast.Assign) and hasattr(node.targets[0], "id")}
    tested = {
        n.attr for path in CONTRACTS for n in ast.walk(ast.parse(path.read_text())) if isinstance(n, ast.Attribute)
    }
    assert {name for name in defined - tested if not is_private(name)} == {"AnyFunction"}
