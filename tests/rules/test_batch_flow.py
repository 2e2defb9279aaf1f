"""What `--ddp` declines because a rank's part of a batch would give another result, and what it must not decline."""

import textwrap

import pytest

from autohalf.common.errors import CommandError
from helpers import convert, write

SCRIPT = """
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader
class Centred(nn.Module):
    def forward(self, x):
        return x - x.mean(0)
class Gated(nn.Linear):
    def forward(self, x):
        gates = super().forward(x).softmax(-1)
        return gates, gates.mean(dim=0).square().sum()
class Focal(nn.Module):
    def __init__(self, inner, outer="mean"):
        super().__init__()
        self.ce, self.outer = nn.CrossEntropyLoss(reduction=inner), outer
    def forward(self, out, y):
        loss = (1 - torch.exp(-self.ce(out, y))) * self.ce(out, y)
        return loss.sum(0) if self.outer == "sum" else loss.mean()
class Meter:
    def update(self, value):
        self.value = value
model, centred, gated = nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 4), Centred()).cuda(), Gated(4, 4)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
memory, seen, trained, validated = torch.zeros(64, 4), 0, Meter(), Meter()
for epoch in range(3):
    for x, y in DataLoader(data, batch_size=8):
        out = model(x)
        loss = F.cross_entropy(out, y)
{before}
        loss.backward()
{after}
        optimizer.step()
{between}
"""
STATISTIC, COUPLED, STEERED = "statistic of the whole batch", "compares the samples", "steers training"


def write_script(before="", after="", between=""):
    parts = {"before": (before, 8), "after": (after, 8), "between": (between, 4)}
    write({"train.py": SCRIPT.format(**{k: textwrap.indent(text, " " * by) for k, (text, by) in parts.items()})})


@pytest.mark.parametrize(
    ("lines", "reason"),
    [
        (["loss = F.mse_loss(out, x).sqrt()"], STATISTIC),
        (["loss = (out * (x - x.mean())).mean()"], STATISTIC),
        (["loss = F.cross_entropy(centred(x), y)"], STATISTIC),
        (["loss = loss + gated(x)[1]"], STATISTIC),
        (["terms = dict(a=loss, b=loss.exp())\nloss = sum(terms.values())"], STATISTIC),
        (["loss = Focal('mean')(out, y)"], STATISTIC),
        (["loss = nn.CrossEntropyLoss(1 / y.bincount())(out, y)"], STATISTIC),
        (["loss = Focal('none', 'sum')(out, y)"], "sums over the batch"),
        (["loss = F.mse_loss(out, x, reduction='sum') / 8"], "sums over the batch"),
        (["loss = loss / x.size(0)"], "scaled by the size"),
        (["known = ~x.isnan()\nloss = F.mse_loss(out[known], x[known])"], "divides by a count"),
        (["loss = (out[:, None] - out[None]).abs().mean()"], COUPLED),
        (["loss = torch.einsum('ic,jc->ij', out, x).mean()"], COUPLED),
        (["loss = F.mse_loss(out, x.flip(0))"], COUPLED),
        (["loss = F.mse_loss(out[1:], x[:-1])"], COUPLED),
        (["loss = F.cross_entropy(out, y, reduction='none').topk(4).values.mean()"], COUPLED),
        (["loss = F.mse_loss(out, memory[y])", "memory[y] = out.detach()"], "keeps results"),
        (["total = loss.item()", "", "schedule.step(total)"], STEERED),
        (["", "seen += len(x)", "if seen > 99: break"], STEERED),
        (["", "trained.update((out > 0).float().mean())", "if trained.value > 0.9: break"], STEERED),
    ],
)
def test_what_a_part_of_the_batch_would_change_is_declined(lines, reason, project):
    write_script(*lines)
    with pytest.raises(CommandError, match=rf"{reason}.*\(train.py:\d+\)"):
        convert(ddp=True)


@pytest.mark.parametrize(
    "lines",
    [
        ["loss = Focal('none')(out, y)"],
        ["loss = F.cross_entropy(gated(x)[0], y)"],
        ["loss = F.cross_entropy(out[y > 0], y[y > 0])"],
        ["loss = out.square().sum() / len(x) + out.mean(0).sum() / 2"],
        ["loss = (out - out.mean(1, keepdim=True)).norm(dim=1).mean()"],
        ["loss = torch.stack([out, model(-x)]).mean(0).square().mean()"],
        ["loss = out[torch.arange(len(y)), y].mean()"],
        ["loss = out[:, : y.max()].exp().mean()"],
        ["loss = loss + sum(p.abs().sum() for p in model.parameters())"],
        ["loss = -library.likelihood(out, y) / len(x)"],
        ["terms = {'loss': loss}\nterms['perplexity'] = loss.exp()\nloss = terms['loss']"],
        ["print(loss.exp(), out.std())"],
        ["loss = loss.sqrt()  # autohalf: ignore[ddp]"],
        ["", "total = loss.item() * len(x)", "schedule.step(total)"],
        ["", "trained.update(out.mean())", "validated.update(model(held).mean())\nif validated.value > 0.9: break"],
    ],
)
def test_what_adds_up_over_the_ranks_is_converted(lines, project):
    write_script(*lines)
    assert convert(ddp=True).changes and not convert(ddp=True).changes


def test_rank_0_changes_files_and_the_others_wait_to_read_them(project):
    lines = (
        "np.save(run / 'a.npy', 1)\nnp.load(run / 'a.npy')\nnp.load(given)\nold.unlink()\nlog.open('a')\nlog.exists()"
    )
    write_script(between=f"import numpy as np\n{lines}\nname.replace('a', 'b')")
    convert(ddp=True)
    converted = (project / "train.py").read_text()
    wrapped = ("after_rank_0(np.load)(run", "on_rank_0(old.unlink)", "on_rank_0(log.open)", "after_rank_0(log.exists)")
    assert all(part in converted for part in (*wrapped, " np.load(given)", " name.replace("))
    assert not convert(ddp=True).changes
