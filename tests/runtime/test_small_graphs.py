"""The runtime's chores replay from CUDA graphs of their own, and give what they would give without."""

import pytest
import torch
from torch import nn

import autohalf
from autohalf.runtime import small_graphs
from autohalf.runtime.unpadding import counting
from helpers import events

REPLAYS = "token counts and gradient norms replayed"
pytestmark = pytest.mark.skipif(torch.__version__ < "2.11", reason="an older torch gets no such graphs")


@pytest.mark.parametrize("graphs", [True, False])
def test_a_chore_reads_the_present_values(graph_device, graphs):
    autohalf.configure(graphs=graphs)
    x, graph = torch.zeros(3, device=graph_device), small_graphs.SmallGraph()
    sums = [graph.run(x.sum, x.add_(1)).item() for _ in range(10)]
    assert sums == list(range(3, 33, 3)) and events()[REPLAYS] == graphs * (10 - small_graphs.WARM_UP_CALLS)


def test_a_chore_that_waits_for_the_gpu_goes_on_without_a_graph(graph_device):
    autohalf.configure(graphs=True)
    x, graph = torch.zeros(3, device=graph_device), small_graphs.SmallGraph()
    sums = [graph.run(lambda: x.sum().item(), x.add_(1)) for _ in range(10)]
    assert sums == list(range(3, 33, 3)) and not events()[REPLAYS] and torch.rand(1, device=graph_device) < 1


def test_each_shape_and_number_is_counted_by_itself(graph_device):
    autohalf.configure(graphs=True)
    count = counting.ReplayedCounts(lambda inputs: (inputs[2] > inputs[5]).sum())
    for step in range(100):
        ids, least = torch.randint(9, (2, 6 + step % 3), device=graph_device), step % 2
        assert count({2: ids, 5: least}) == (ids > least).sum()
    assert 0 < events()[REPLAYS] <= counting.MAX_SHAPES * (17 - small_graphs.WARM_UP_CALLS)


@pytest.mark.parametrize("limits", [[0.1] * 30, [0.1] * 18 + [0.02] * 12, [0.1 / step for step in range(1, 31)]])
def test_clipping_keeps_its_norms_and_follows_its_limit(graph_device, limits):
    def train(converted):
        autohalf.configure(level="O0", graphs=converted, audit=False)
        torch.manual_seed(0)
        model, norms = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)).to(graph_device), []
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=0.01)  # so that the gradients' size counts
        clip = autohalf.clip_grad_norm_ if converted else nn.utils.clip_grad_norm_
        for limit in limits:
            with autohalf.autocast():
                result = model(torch.randn(5, 4).to(graph_device))
            autohalf.backward((result - 1).square().mean())
            norms.append(clip(model.parameters(), limit))
            (autohalf.fuse(optimizer) if converted else optimizer).step()
            optimizer.zero_grad()
        return norms, model.state_dict()

    expected = train(False)
    autohalf.reset()
    torch.testing.assert_close(train(True), expected)
    assert bool(events()[REPLAYS]) == (limits[-1] == limits[-2])
