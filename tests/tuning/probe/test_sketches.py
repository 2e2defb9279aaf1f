import pytest
import torch

from autohalf.tuning.probe.sketches import sketch


def distance(found, expected):
    found, expected = (torch.as_tensor(values) for values in (found, expected))
    return ((found - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("seed", range(20))
def test_sketches_are_as_far_apart_as_an_embeddings_gradients_under_other_dropout_masks(seed):
    torch.manual_seed(seed)
    gradient = torch.randn(2000, 64) * torch.where(torch.rand(2000, 1) < 0.03, 1.0, 1e-3)
    first, second = (torch.dropout(gradient, 0.1, True) for _ in range(2))
    assert 0.55 < distance(sketch(first), sketch(second)) / distance(first, second) < 1.6


def test_every_entry_counts_and_the_scripts_random_stream_stays():
    state = torch.get_rng_state()
    assert all(any(sketch(one)) for size in (1, 36, 37, 80) for one in torch.eye(size))
    assert torch.equal(state, torch.get_rng_state())
