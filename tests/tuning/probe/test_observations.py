"""What a run shows about a script, and that watching it does not keep it from a fast path."""

from pathlib import Path

import pytest

from autohalf.recipe import Recipe
from autohalf.tuning.candidates.effects import idle_settings
from autohalf.tuning.candidates.trials import Candidate
from helpers import write
from tuning.scripts import write_loop

TOKENS = """
import torch
from torch import nn
table, mix, head = nn.Embedding(50, 8).requires_grad_(False), nn.Linear(8, 50), nn.Linear(50, 50)
optimizer = torch.optim.SGD([*mix.parameters(), *head.parameters()], lr=0.1)
for step in range(8):
    tokens = torch.randint(1, 50, (4, 8))
    tokens[:, 6:] = 0
    hidden = mix(table(tokens))
    loss = nn.functional.cross_entropy(head({hidden}).flatten(0, 1), tokens.flatten(), ignore_index=0)
    loss.backward()
    optimizer.step(); optimizer.zero_grad()
"""
EMULATED = f"""
sys.path.append({str(Path(__file__).parents[2])!r})
import emulated_graphs, types
emulated_graphs.install(__import__("pytest").MonkeyPatch())
"""
GRAPHS = Recipe(dtype="bf16", graphs=True, audit=False)
SHORT = {"compared_steps": 2, "timed_steps": 6}


@pytest.mark.parametrize(("hidden", "share"), [("hidden", 0.25), ("hidden + hidden.mean(1, keepdim=True)", 0.125)])
def test_rows_that_do_not_reach_the_loss_are_counted(hidden, share, runner):
    write({"train.py": TOKENS.format(hidden=hidden)})
    found = runner().run("0", Candidate(None)).measurement
    assert (found.has_embeddings, found.idle_share, found.logit_count) == (True, share, 4 * 8 * 50)


@pytest.mark.parametrize("calls", ["accumulated", "added up"])
def test_a_model_that_is_called_often_in_the_first_step_gets_its_graph(calls, runner):
    write_loop(before=EMULATED + "passes = 4" * (calls == "accumulated"))
    if calls == "added up":
        script = Path("train.py").read_text()
        write({"train.py": script.replace("net(x)[:, 0]", "(net(x) + net(2 * x) + net(3 * x) + net(4 * x))[:, 0] / 9")})
    found = runner().run("1", Candidate(GRAPHS), **SHORT).measurement
    assert found.timed_replays, found.error or found.runtime["refusals"]


def test_steps_are_timed_only_after_adapt_has_chosen(runner):
    clock = """
from autohalf.runtime.executors import adaptive
adaptive.WINDOW, adaptive.FP32_MEMORY, adaptive.synchronised_clock = 4, 0, lambda: now[0]
now = [0.0]
"""
    inside = "now[0] += 1 if h.dtype == torch.float32 else 1.2; h = h / max(1, h.abs().max().item())"
    write_loop(before=EMULATED + clock, inside=inside)
    recipe = Recipe(dtype="bf16", graphs=True, adapt=True, audit=False)
    found = runner().run("1", Candidate(recipe), **SHORT).measurement
    assert found.steps >= 4 + 4 * 4 + 6 and found.timed_steps == 6, found.error
    assert idle_settings(recipe, found, found) == {"level": "O0", "graphs": False}
