import pytest
import torch
import torch.nn.functional as F
from torch import nn

from autohalf.runtime.core.batch_statistics import is_batch_norm


class Renamed(nn.BatchNorm1d):
    pass


class WrittenOut(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.register_buffer("running_mean", torch.zeros(width))
        self.register_buffer("running_var", torch.ones(width))

    def forward(self, x):
        return F.batch_norm(x, self.running_mean, self.running_var, training=self.training)


@pytest.mark.parametrize(
    "layer",
    [
        nn.BatchNorm1d(4),
        Renamed(4),
        Renamed(4, track_running_stats=False),
        WrittenOut(4),
        nn.InstanceNorm1d(4),
        nn.GroupNorm(2, 4),
        nn.LayerNorm(5),
    ],
    ids=repr,
)
def test_it_names_the_layers_that_couple_samples(layer):
    batch = torch.randn(6, 4, 5, generator=torch.Generator().manual_seed(0))
    couples_samples = not torch.allclose(layer(batch)[:3], layer(batch[:3]), atol=1e-4)
    assert is_batch_norm(layer) == couples_samples
