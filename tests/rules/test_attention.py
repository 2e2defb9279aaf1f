"""Attention in many spellings, converted and run beside its original."""

import runpy
import textwrap

import pytest
import torch

import autohalf
from helpers import convert, events, write

SCRIPT = """
import math
import torch
import torch.nn.functional as F
from torch import nn

def upper(n):
    return torch.ones(n, n).triu(1).bool()

class Inner(nn.Module):
    def forward(self, q, k, v, dropout=None):
{inner}

class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.drop, self.soft = nn.Linear(16, 48), nn.Dropout(0.0), nn.Softmax(dim=-1)
        self.heat, self.table = nn.Parameter(torch.rand(2, 1, 1)), nn.Parameter(torch.randn(2, 6, 6))
        self.inner = Inner()
        self.register_buffer("bias", torch.tril(torch.ones(9, 9)).view(1, 1, 9, 9))

    def forward(self, x, keep):
        B, T, _ = x.shape
        q, k, v = self.qkv(x).view(B, T, 3, 2, 8).permute(2, 0, 3, 1, 4)
        keep = keep[:, None, None, :]
{body}

if __name__ == "__main__":
    model = Attention()
    model(torch.randn(3, 6, 16), torch.ones(3, 6).bool()).sum().backward()
"""
SPELLINGS = {
    "plain": "return F.softmax(q @ k.transpose(-1, -2) / math.sqrt(8), dim=-1) @ v",
    "additive": """
        s = torch.matmul(q, k.transpose(2, 3)) * 8**-0.5
        s = s + (1.0 - keep.float()) * -10000.0
        return torch.matmul(self.drop(nn.Softmax(dim=-1)(s)), v)
    """,
    "filled": """
        s = (q / 3).matmul(k.mT)
        if keep is not None:
            s = s.masked_fill(keep == 0, -1e9)
        p = self.soft(s.float()).type_as(v)
        p = F.dropout(p, 0.5, training=False)
        return p.matmul(v).view(B, -1)
    """,
    "filled in place, then scaled": """
        s = q @ k.mT
        s.masked_fill_(~keep, torch.finfo(s.dtype).min)
        s /= 3
        return s.softmax(-1) @ v
    """,
    "where": "return torch.softmax(torch.where(keep, q @ k.mT, -1e4), 3) @ v",
    "causal": """
        s = q @ k.mT * 0.3
        s = s.masked_fill(self.bias[:, :, :T, :T] == 0, float("-inf"))
        return self.drop(s.softmax(dim=-1)) @ v
    """,
    "causal from a helper": "return (q @ k.mT).masked_fill(upper(T).to(x.device), -1e9).softmax(-1) @ v",
    "causal, added": "return (q @ k.mT + torch.full((T, T), -math.inf, device=x.device).triu(1)).softmax(-1) @ v",
    "a fixed mask that is not causal": "return (q @ k.mT).masked_fill(self.bias[..., :T, :T].transpose(2, 3) == 0, -1e9).softmax(-1) @ v",
    "causal and padded": """
        s = (q @ k.mT).masked_fill(self.bias[:, :, :T, :T] == 0, -1e9).masked_fill(~keep, -1e9)
        return s.softmax(-1) @ v
    """,
    "learned bias and temperature": "return (self.table + q @ k.mT * self.heat).softmax(-1) @ v",
    "einsum": """
        s = torch.einsum("b h i d, b h j d -> b h i j", q, k) * 0.3
        return torch.einsum("b h i j, b h j d -> b h i d", s.softmax(dim=-1), v)
    """,
    "einsum, heads last": """
        s = torch.einsum("nkhd,nqhd->nhqk", [k.transpose(1, 2), q.transpose(1, 2)])
        s = s.masked_fill(keep == 0, float("-1e20"))
        return torch.einsum("nhql,nlhd->nqhd", [torch.softmax(s / 3, dim=3), v.transpose(1, 2)])
    """,
    "a mask in the scores' type": """
        s = q @ k.mT
        s += (~keep).type_as(s) * s.new_tensor(-1e4)
        return s.softmax(-1) @ v
    """,
    "weights that the caller drops": """
        out, _ = self.inner(q, k, v, dropout=self.drop)
        return out
    """,
    "bmm": """
        s = torch.bmm(q[:, 0], k[:, 0].transpose(1, 2)).masked_fill(~keep[:, 0], -1e9)
        return torch.bmm(F.softmax(s, dim=2), v[:, 0])
    """,
}
# The rewriter cannot tell these from attention, and the runtime computes them as written.
LOOKALIKES = {
    "softmax over the heads": "return (q @ k.mT).softmax(1) @ v",
    "a fill that leaves weight": "return (q @ k.mT).masked_fill(~keep, 0.0).softmax(-1) @ v",
    "a gate on the scores": "return ((q @ k.mT) * self.table).softmax(-1) @ v",
    "a gate on the weights": "return ((q @ k.mT).softmax(-1) * keep) @ v",
    "shared keys": "return (q @ k[:, :1].mT).softmax(-1) @ v",
}
DECLINED = {
    "returned": "p = (q @ k.mT).softmax(-1)\nreturn p @ v, p",
    "also returned": "out, p = self.inner(q, k, v, self.drop)\nreturn out * p.mean()",
    "used": "p = (q @ k.mT).softmax(-1)\nself.weights = p\nreturn p @ v",
    "given to tanh": "return torch.tanh(q @ k.mT).softmax(-1) @ v",
    "used on line": "s = q @ k.mT\ns[..., 0] = 0\nreturn s.softmax(-1) @ v",
    "several products": "p = self.drop((q @ k.mT).softmax(-1))\nreturn p @ v + p @ k",
    "second derivatives": "torch.autograd.grad(q.sum(), x, create_graph=True)\nreturn (q @ k.mT).softmax(-1) @ v",
}


def write_script(body):
    inner = "p = dropout((q @ k.mT).softmax(-1))\nreturn p @ v, p" if "inner" in body else "pass"
    texts = {"body": textwrap.dedent(body).strip(), "inner": inner}
    write({"train.py": SCRIPT.format(**{name: textwrap.indent(text, " " * 8) for name, text in texts.items()})})


def outcome(device):
    """The second sample is padded, and the third is masked whole."""
    torch.manual_seed(0)
    model, x = runpy.run_path("train.py")["Attention"]().to(device), torch.randn(3, 6, 16).to(device).requires_grad_()
    keep = (torch.arange(6) < torch.tensor([[6], [4], [0]])).to(device)
    with autohalf.autocast():
        out = model(x, keep)
    grads = torch.autograd.grad(out.sin().sum(), [x, *model.parameters()], allow_unused=True)
    return [out, *(grad for grad in grads if grad is not None)]


@pytest.mark.parametrize(
    ("level", "dtype", "error"), [("O0", "auto", 1e-3), ("O2", "bf16", 0.03), ("O1", "fp16", 4e-3)]
)
@pytest.mark.parametrize("name", [*SPELLINGS, *LOOKALIKES])
def test_same_result_and_gradients(name, level, dtype, error, project, device):
    write_script((SPELLINGS | LOOKALIKES)[name])
    expected = outcome(device)
    convert(level=level, dtype=dtype)
    assert (
        "autohalf.attention_query(" in (project / "train.py").read_text()
        and not convert(level=level, dtype=dtype).changes
    )
    for found, wanted in zip(outcome(device), expected, strict=True):
        assert (found - wanted).norm() <= error * wanted.norm()
    assert events()["fused attention"] == (name in SPELLINGS)
    assert any("runs as written" in note for note in autohalf.report()["notes"]) == (name in LOOKALIKES)


@pytest.mark.parametrize("name", SPELLINGS)
def test_only_a_triangle_runs_as_causal_and_the_edit_can_be_taken_back(name, project, device, monkeypatch):
    write_script(SPELLINGS[name])
    original, calls, kernel = (project / "train.py").read_text(), [], torch.nn.functional.scaled_dot_product_attention
    convert(level="O0")
    monkeypatch.setattr(
        torch.nn.functional, "scaled_dot_product_attention", lambda *a, **k: calls.append(k) or kernel(*a, **k)
    )
    outcome(device)
    assert ("is_causal" in calls[0]) == (name in ("causal", "causal from a helper", "causal, added"))
    convert(rules=())
    assert (project / "train.py").read_text() == original


@pytest.mark.parametrize(
    ("mask", "is_nan"), [(".masked_fill(~keep, -math.inf)", True), (" + torch.where(keep, 0.0, -1e9)", False)]
)
@pytest.mark.parametrize("level", ["O0", "O2"])
def test_a_row_that_is_masked_whole_keeps_its_result(mask, is_nan, level, project, device):
    write_script(f"return ((q @ k.mT){mask}).softmax(-1) @ v")
    expected = outcome(device)[0]
    convert(level=level, dtype="bf16")
    assert expected[2].isnan().all() == is_nan
    torch.testing.assert_close(outcome(device)[0], expected, rtol=0.03, atol=0.03, equal_nan=True)


def test_dropout_keeps_its_rate(project, device):
    write_script(
        "return F.dropout((0 * q @ k.mT).softmax(-1), 0.25) @ torch.eye(T, device=x.device).expand(B, 2, T, T)"
    )
    convert(level="O0")
    weights = outcome(device)[0]
    assert events()["fused attention"] == 1
    assert 0.15 < (weights == 0).float().mean() < 0.35 and weights.max().item() == pytest.approx(1 / 6 / 0.75)


@pytest.mark.parametrize("level", ["O0", "O2"])
def test_the_result_can_be_written_in_place_at_every_pass(level, project, device):
    write_script("out = ((q @ k.mT).softmax(-1) @ v).transpose(1, 2).contiguous()\nout *= 2\nreturn out")
    convert(level=level, dtype="bf16")
    model, x = runpy.run_path("train.py")["Attention"]().to(device), torch.randn(3, 6, 16, device=device)
    grads = []
    for _ in range(4):
        with autohalf.autocast():
            grads += torch.autograd.grad(model(x, torch.ones(3, 6)).sum(), model.qkv.weight)
    torch.testing.assert_close(grads[-1], grads[0], rtol=0.02, atol=0.02)


def test_a_hook_gets_the_weights(project):
    write_script(SPELLINGS["causal"])
    convert(level="O0")
    model, seen = runpy.run_path("train.py")["Attention"](), []
    model.drop.register_forward_hook(lambda module, args, result: seen.append(result.detach()))
    model(torch.randn(3, 6, 16), torch.ones(3, 6))
    torch.testing.assert_close(seen[0].sum(-1), torch.ones(3, 2, 6))


@pytest.mark.parametrize("reason", DECLINED)
def test_left_alone_with_the_reason(reason, project):
    write_script(DECLINED[reason])
    (note,) = [note for note in convert().notes if note.rule == "fused-attention"]
    assert not note.applied and reason in note.message and "attention_query" not in (project / "train.py").read_text()


@pytest.mark.parametrize(
    "mask", ["~keep", "upper(T) | ~keep", "self.bias[:, :, B : B + T, :T] == 0", "torch.ones(T, T).triu(B).bool()"]
)
def test_a_mask_that_can_vary_is_not_called_fixed(mask, project):
    write_script(f"return (q @ k.mT).masked_fill({mask}, -1e9).softmax(-1) @ v")
    convert()
    assert "autohalf.attention_query(q) @" in (project / "train.py").read_text()
