from pathlib import Path

import pytest
import torch

from autohalf.common.op_names import canonical
from autohalf.runtime.casting import op_tables
from autohalf_rules.analysis.vocabulary import MODULE_CLASSES, OPS
from helpers import convert, write

HEAD = """import torch
from torch import nn, optim
from torch.optim import *
from torch.utils import data as D
d, p = setup()
loader = D.DataLoader(rows)
custom = D.DataLoader(rows, collate_fn=f)
nn.Linear(1, 1)(x).backward()
"""
EDITED = [
    ("o = AdamW(p)", "o = autohalf.fuse(AdamW(p))"),
    ("o = getattr(optim, name)(p)", "o = autohalf.fuse(getattr(optim, name)(p))"),
    ("k = {'a': optim.SGD}[name]\no = k(p)", "o = autohalf.fuse(k(p))"),
    ("def make(kind=optim.Adam):\n    return kind(p)", "return autohalf.fuse(kind(p))"),
    ("class Adam(optim.Optimizer): pass\no = Adam(p)", "o = autohalf.fuse(Adam(p))"),
    ("class A(optim.Optimizer): pass\nclass B(A): pass\no = B(p)", "o = autohalf.fuse(B(p))"),
    ("from lion_pytorch import Lion\no = Lion(p)", "o = autohalf.fuse(Lion(p))"),
    ("self.opt.zero_grad(set_to_none=False)", "autohalf.zero_grad(self.opt)"),
    ("for i, (a, b) in enumerate(loader):\n    a = a.cuda()", "a = a.cuda(non_blocking=True)"),
    ("for b in loader:\n    b = {k: v.to(d) for k, v in b.items()}", "v.to(d, non_blocking=True)"),
    ("torch.autograd.backward([a, b])", "autohalf.backward_all([a, b])"),
    ("(a + b).backward(retain_graph=True)", "autohalf.backward(a + b, retain_graph=True)"),
]
LEFT_ALONE = [
    "o = optim.Adam(p, capturable=True)",
    "o = optim.LBFGS(p)",
    "class DataLoader: pass\nother = DataLoader(rows)",
    "class Stream(D.IterableDataset): pass\nother = D.DataLoader(Stream())",
    "opt.zero_grad(False)\nprint(p.grad.norm())",
    "for a in custom:\n    a = a.to(d)",
    "for a in loader:\n    a = f(a)\n    a = a.to(d)",
    "for a in loader:\n    b = a.to('cpu')",
    "for a in loader:\n    b = a.to(d)\n    a.zero_()",
    "for a in rows:\n    a = a.to(d)",
]


@pytest.mark.parametrize(("code", "expected"), EDITED)
def test_edited(code, expected, project):
    write({"train.py": f"{HEAD}{code}\n"})
    convert()
    assert expected in Path("train.py").read_text()


@pytest.mark.parametrize("code", LEFT_ALONE)
def test_left_alone(code, project):
    write({"train.py": f"{HEAD}{code}\n"})
    convert()
    assert Path("train.py").read_text().endswith(f"{code}\n")


def test_a_variable_called_autohalf_keeps_its_meaning(project):
    write({"train.py": f"{HEAD}autohalf = True\n"})
    convert()
    text = Path("train.py").read_text()
    assert "import autohalf as autohalf_\n" in text and "autohalf_.backward" in text


def test_the_vocabulary_knows_the_runtimes_ops_and_torchs_modules():
    tables = [value for name, value in vars(op_tables).items() if name.isupper() and isinstance(value, frozenset)]
    public = {name.removesuffix("_") for table in tables for name in table if not name.startswith("_")}
    assert public - set(map(canonical, OPS)) == {"getitem", "invert"}  # the operators, as torch.compile names them
    classes = {
        name for name, value in vars(torch.nn).items() if isinstance(value, type) and issubclass(value, torch.nn.Module)
    }
    assert classes - MODULE_CLASSES == set()
