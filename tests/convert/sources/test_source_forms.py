"""One script as people really save it, and input that must be refused."""

import ast
import codecs
import re
import subprocess
from pathlib import Path

import pytest

from helpers import autohalf_command, convert

CLEAN = '''\
"""Régression: a small model."""
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def main():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    loader = DataLoader(TensorDataset(torch.randn(64, 8), torch.randn(64, 1)), batch_size=16)
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 1)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    for x, y in loader:
        optimizer.zero_grad()
        out = model(x.to(device))  # prédiction
        loss = nn.functional.mse_loss(out, y.to(device))
        loss.backward()
        optimizer.step()


if __name__ == "__main__":
    main()
'''
UTF8 = CLEAN.encode()

# name: (file name, bytes, what must still be true of the converted bytes)
FORMS = {
    "clean": ("train.py", UTF8, lambda b: "# prédiction".encode() in b),
    "crlf": ("train.py", UTF8.replace(b"\n", b"\r\n"), lambda b: b.count(b"\n") == b.count(b"\r\n")),
    "tabs": ("train.py", UTF8.replace(b"    ", b"\t"), lambda b: not re.search(rb"(?m)^\t* ", b)),
    "two spaces": ("train.py", UTF8.replace(b"    ", b"  "), lambda b: b"\n  device = " in b),
    "byte-order mark": ("train.py", codecs.BOM_UTF8 + UTF8, lambda b: b.startswith(codecs.BOM_UTF8)),
    "latin-1": ("train.py", b"# -*- coding: latin-1 -*-\n" + CLEAN.encode("latin-1"), lambda b: b"pr\xe9diction" in b),
    "gbk": ("train.py", ("# coding=gbk\n# 训练\n" + CLEAN).encode("gbk"), lambda b: "训练".encode("gbk") in b),
    "shebang": ("train.py", b"#!/usr/bin/env python\n" + UTF8, lambda b: b.startswith(b"#!/usr/bin/env python\n")),
    "no final newline": ("train.py", UTF8.rstrip(), lambda b: b.endswith(b"main()")),
    "form feed": ("train.py", UTF8.replace(b"\ndef main", b"\n\x0cdef main"), lambda b: b"\x0c" in b),
    "semicolons": ("train.py", UTF8.replace(b"backward()\n        ", b"backward(); "), lambda b: True),
    "backslash": ("train.py", UTF8.replace(b"loss = nn", b"loss = \\\n            nn"), lambda b: b"\\\n" in b),
    "spaces and accents in the name": ("mon entraînement v2.py", UTF8, lambda b: True),
}
# name: (bytes or None for no file, exit status, what the message must match)
REFUSALS = {
    "missing file": (None, 2, r"train\.py"),
    "syntax error": (UTF8.replace(b"in loader:", b"in loader"), 2, r"train\.py\D{1,10}12"),
    "python 2": (UTF8 + b'print "done"\n', 2, r"(?i)python ?2"),
    "binary": (bytes(range(256)) * 64, 2, r"train\.py"),
    "utf-16": (CLEAN.encode("utf-16"), 2, r"(?i)utf-?16"),
    "empty": (b"", 1, r"(?i)train|backward"),
    "no training": (b"import torch\nprint(torch.ones(3))\n", 1, r"(?i)train|backward"),
    "deep nesting": (UTF8 + b"x = " + b"[" * 6000 + b"]" * 6000 + b"\n", 2, r"(?i)nest|deep"),
    "long chain": (UTF8 + b"x = " + b" + ".join([b"1"] * 50000) + b"\n", 2, r"(?i)nest|deep|complex"),
    "too large": (UTF8 + b"x = 1\n" * 400_000, 2, r"(?i)large|size|limit"),
}


@pytest.mark.parametrize("form", FORMS)
def test_form_survives(form, project):
    name, source, keeps = FORMS[form]
    subprocess.run(["git", "init", "-q", ".."], check=True)  # below a repository's root, some headers are skipped
    Path("clean.py").write_bytes(UTF8)
    assert autohalf_command("convert", "clean.py", "--write").returncode == 0
    (path := Path(name)).write_bytes(source)
    path.chmod(0o755)

    written = autohalf_command("convert", name, "--write")
    converted = path.read_bytes()
    assert ast.dump(ast.parse(converted)) == ast.dump(ast.parse(Path("clean.py").read_bytes()))
    assert keeps(converted) and path.stat().st_mode & 0o777 == 0o755
    assert not convert(name, graphs=True, adapt=True).changes

    subprocess.run(["git", "apply", "-R", *Path(".autohalf/applied").glob("*/changes.diff")], check=True)
    assert path.read_bytes() == source
    subprocess.run(["git", "apply", "-"], input=written.stdout, check=True)
    assert path.read_bytes() == converted


@pytest.mark.parametrize("refusal", REFUSALS)
def test_refusal_names_its_cause(refusal, project):
    source, status, pattern = REFUSALS[refusal]
    if source is not None:
        Path("train.py").write_bytes(source)
    done = autohalf_command("convert", "train.py", "--write", text=True)
    assert done.returncode == status and re.search(pattern, done.stderr) and "Traceback" not in done.stderr
    assert source is None or Path("train.py").read_bytes() == source


def test_a_400_branch_elif_converts(project):
    branches = "".join(f"elif n == {n}:\n    loss = model(x + {n})\n" for n in range(400))
    Path("train.py").write_text(f"import torch\nif n < 0:\n    pass\n{branches}loss.backward()\n")
    done = autohalf_command("convert", "train.py", text=True)
    assert done.returncode == 0 and done.stdout.count("autohalf.autocast()") == 400
