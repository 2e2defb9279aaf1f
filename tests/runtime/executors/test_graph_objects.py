"""A model that is given PyTorch Geometric's objects is replayed while their shapes repeat."""

import pytest
import torch
from torch import nn

import autohalf
from autohalf.runtime.regions.structure import flatten, unflatten
from helpers import events, notes

geometric = pytest.importorskip("torch_geometric")
Batch, Data, HeteroData = geometric.data.Batch, geometric.data.Data, geometric.data.HeteroData
pytestmark = pytest.mark.usefixtures("graph_device")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
STEPS, REPLAYS = 12, 7


class Net(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.sage, self.gin = geometric.nn.SAGEConv(4, 8), geometric.nn.GINConv(nn.Linear(8, 4))
        self.own_forward = forward

    def nodes(self, x, edges):
        return self.gin(self.sage(x, edges).relu(), edges)

    def forward(self, data):
        return self.own_forward(self, data)


def graph(nodes=5):
    return Data(x=torch.randn(nodes, 4), edge_index=torch.randint(nodes, (2, 9)))


def mixed_graph():
    data, plain = HeteroData(), graph()
    data["atom"].x, data["atom", "bond", "atom"].edge_index = plain.x, plain.edge_index
    return data


def on_nodes(self, data):
    """Without the division, training is chaotic, and the order of a GPU's atomic sums decides where it ends."""
    return self.nodes(data.x, data.edge_index) / data.num_nodes


def pooled(self, data):
    return geometric.nn.global_mean_pool(on_nodes(self, data), data.batch, data.num_graphs)


def compare(forward, batch_of):
    results = []
    for graphs in (False, True):
        autohalf.reset()
        autohalf.configure(level="O0", graphs=graphs)
        torch.manual_seed(0)
        model, first = Net(forward).to(DEVICE), graph()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
        for step in range(STEPS):
            data = batch_of(first, step).to(DEVICE)
            with autohalf.autocast():
                out = model(data)
            autohalf.backward((out.x * out.num_nodes if isinstance(out, Data) else out).sin().sum())
            optimizer.step()
            optimizer.zero_grad()
        results.append(model.state_dict())
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)
    return events().get("CUDA graph replays", 0)


@pytest.mark.parametrize(
    ("forward", "batch_of"),
    [
        (on_nodes, lambda first, _: first),
        (pooled, lambda *_: Batch.from_data_list([graph(), graph()])),
        (lambda self, data: Data(x=on_nodes(self, data)), lambda *_: graph()),
        (
            lambda self, data: self.nodes(data.x_dict["atom"], data["bond"].edge_index) / data.num_nodes,
            lambda *_: Batch.from_data_list([mixed_graph(), mixed_graph()]),
        ),
    ],
    ids=["the same graph", "batches", "returned", "heterogeneous"],
)
def test_graph_objects_are_replayed(forward, batch_of):
    assert compare(forward, batch_of) == REPLAYS, notes()


def test_a_model_that_takes_its_batch_apart_follows_the_boundaries():
    def batch_of(_, step):
        return Batch.from_data_list([graph(4 + step // 8), graph(6 - step // 8)])

    compare(lambda self, data: on_nodes(self, data)[: data._slice_dict["x"].tolist()[1]], batch_of)


def test_each_batch_that_is_built_has_boundaries_of_its_own():
    parts = flatten(Batch.from_data_list([graph(), graph()]).to(DEVICE))
    unflatten(*parts)._slice_dict["x"] += 1
    assert unflatten(*parts)._slice_dict["x"].tolist() == [0, 5, 10]


def test_a_model_that_changes_its_graph_is_refused():
    def forward(self, data):
        data.x = on_nodes(self, data)
        return data.x

    assert not compare(forward, lambda *_: graph()) and "that it is given" in notes()
