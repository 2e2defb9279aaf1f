"""Generated loops in many spellings and file forms."""

import contextlib
import io
import os
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from autohalf.convert.conversion import Converter
from autohalf.recipe import LEVELS
from autohalf_rules import RULES
from helpers import convert

FORWARDS = [
    ["out = net(x)", "loss = out.square().mean()"],
    ["loss = (", "    net(x)  # remark é", "    .square().mean()", ")"],
    ["out = net(x); loss = out.square().mean()"],
    ["if step % 2: loss = net(x).square().mean()", "else: loss = net(2 * x).square().mean()"],
    ["loss = \\", "    net(x).square().mean()"],
    ["first = net(x)", "", "# between", "second = net(x + len('''a", "\0  b'''))", "loss = (first * second).mean()"],
    ["loss = helper(net, x)"],
    ["out = net((x + 1).to(device))", "loss = T.nn.functional.cross_entropy(out, out.argmax(1))", "loss *= 2"],
    ["h = net(x)", "w = (h * 2 @ h.T).softmax(", "    -1)", "loss = (w @ h).square().mean()"],
    ["parts = []", "for row in x.chunk(2):", "    parts.append(net(row).square().mean())", "loss = sum(parts)"],
    [
        "out = net(x)",
        "slope, = T.autograd.grad(out.sum(), net.bias, create_graph=True)",
        "loss = (out * slope).square().mean()",
    ],
]
BACKWARDS = [
    ["loss.backward()"],
    ["(loss / 2).backward()  # half"],
    ["T.autograd.backward(loss)"],
    ["(loss).backward( )"],
    ["(loss", "    .sum()  # all", "    .backward())"],
    ["( loss * 2 ) . backward (None)"],
    ["loss.backward(", "    retain_graph=True,", ")"],
]
ENDINGS = [
    ["opt.step(); print(loss.item())"],
    ["T.nn.utils.clip_grad_norm_(net.parameters(), 1)", "opt.step()", "total += loss.item()", "if step: print(total)"],
    ["nn.utils.clip_grad_norm_(net.parameters(), 2)", "T.nn.utils.clip_grad_norm_(net.parameters(), 1)", "opt.step()"],
    ["opt.step()", "total += (loss / 2).item()"],
]
PRINTING_ITS_CODE = [
    ["print(f'{nn.utils.clip_grad_norm_(net.parameters(), 1) = :.0f}')"],
    ["print(f'a={step} {T.nn.utils.clip_grad_norm_(net.parameters(), 1)=}')"],
]
COPIES = [
    [],
    ["x = x.to(device)"],
    ["x = x.to(device, non_blocking=True)"],
    ["y, x = x.to(device, non_blocking=True), x.to(", "    device,", ")"],
]
ZEROINGS = ["opt.zero_grad()", "net.zero_grad(set_to_none=False)", "opt.zero_grad( False )"]
OPTIMIZERS = ["T.optim.Adam(net.parameters(), 0.1)", "T.optim.SGD(net.parameters(),\n\0    lr=0.1)"]
RECIPES = st.fixed_dictionaries(
    {
        "level": st.sampled_from(LEVELS),
        "dtype": st.sampled_from(["bf16", "fp16"]),
        "graphs": st.booleans(),
        "whole_step": st.booleans(),
        "overlap": st.booleans(),
        "compress_gradients": st.booleans(),
    }
)


@st.composite
def scripts(draw, endings=ENDINGS):
    """A line that starts with NUL belongs to a string or a bracket, and is not indented with its block."""
    body = [*draw(st.sampled_from(FORWARDS)), *draw(st.sampled_from(BACKWARDS)), *draw(st.sampled_from(endings))]
    body = [*draw(st.sampled_from(COPIES)), draw(st.sampled_from(ZEROINGS)), *body]
    lines = [
        "net, device = T.nn.Linear(3, 2), T.device('cpu')",
        "total = 0",
        *f"opt = {draw(st.sampled_from(OPTIMIZERS))}".split("\n"),
        "for step, x in enumerate(T.utils.data.DataLoader(T.randn(12, 3), 4, shuffle=True)):",
        *(line if line.startswith("\0") or not line else f"    {line}" for line in body),
    ]
    if draw(st.booleans()):
        lines = [
            "def main():",
            *(line if line.startswith("\0") or not line else f"    {line}" for line in lines),
            "main()",
        ]
    top = draw(st.sampled_from([[], ['"""Doc."""'], ["#!/usr/bin/env python", "from __future__ import annotations"]]))
    lines = [
        *top,
        "import torch as T",
        "from torch import nn",
        "def helper(f, x):",
        "    return f(x).square().mean()",
        *lines,
    ]
    indent, newline = draw(st.sampled_from(["    ", "  ", "\t"])), draw(st.sampled_from(["\n", "\r\n", "\r"]))
    text = newline.join(line[1:] if line.startswith("\0") else line.replace("    ", indent) for line in lines)
    return (text + draw(st.sampled_from(["", newline]))).encode(draw(st.sampled_from(["utf-8", "utf-8-sig"])))


@contextlib.contextmanager
def as_script(data):
    before = os.getcwd()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        try:
            Path("train.py").write_bytes(data)
            yield Path("train.py")
        finally:
            os.chdir(before)


def losses(data):
    torch.manual_seed(0)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(compile(data, "train.py", "exec"), {"__name__": "__main__"})
    return printed.getvalue()


@settings(max_examples=80)
@given(scripts(), RECIPES)
def test_conversion_is_final_and_switched_off_it_gives_the_originals_losses(monkeypatch, data, recipe):
    monkeypatch.setenv("AUTOHALF", "off")
    with as_script(data) as path:
        convert(**recipe)
        assert not convert(**recipe).changes
        assert losses(path.read_bytes()) == losses(data)


@settings(max_examples=60)
@given(scripts(), RECIPES, RECIPES, st.sets(st.sampled_from(sorted(RULES))))
def test_other_settings_replace_the_earlier_ones(data, first, second, ignored):
    with as_script(data) as path:
        ignored -= {"non-blocking"}  # a later conversion leaves that keyword in place
        convert(rules=RULES.keys() - ignored, **second)
        direct = path.read_bytes()
        path.write_bytes(data)
        convert(**first)
        convert(rules=RULES.keys() - ignored, **second)
        assert path.read_bytes() == direct


@settings(max_examples=30)
@given(scripts(ENDINGS + PRINTING_ITS_CODE), RECIPES)
def test_taking_every_rule_back_restores_every_byte(data, recipe):
    with as_script(data) as path:
        convert(rules=RULES.keys() - {"non-blocking"}, **recipe)
        convert(rules=())
        assert path.read_bytes() == data


@settings(max_examples=80)
@given(
    scripts(ENDINGS + PRINTING_ITS_CODE),
    st.lists(st.tuples(RECIPES, st.sets(st.sampled_from(sorted(RULES)))), min_size=1, max_size=2),
)
def test_undo_restores_every_byte_from_the_source_alone(data, conversions):
    with as_script(data) as path:
        for recipe, ignored in conversions:
            convert(rules=RULES.keys() - ignored, **recipe)
        changes = Converter("train.py").undo().changes
        assert (changes[0].after if changes else path.read_bytes()) == data


@settings(max_examples=60)
@given(scripts(), st.sampled_from(["auto", "bf16", "fp16"]), st.booleans())
def test_a_plain_conversion_is_final_and_trains_alike(data, dtype, benchmark):
    with as_script(data) as path:
        convert(plain=True, dtype=dtype, cudnn_benchmark=benchmark)
        assert (
            not convert(plain=True, dtype=dtype, cudnn_benchmark=benchmark).changes
            and b"autohalf" not in path.read_bytes()
        )
        found, expected = ([float(word) for word in losses(text).split()] for text in (path.read_bytes(), data))
        torch.backends.cudnn.benchmark = False
        assert found == pytest.approx(expected, rel=0.05, abs=0.02)
