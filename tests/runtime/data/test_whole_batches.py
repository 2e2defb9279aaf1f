"""A dataset of tensors is indexed a batch at a time, and gives the batches that it gave before."""

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset

import autohalf
from helpers import events

ROWS = 10


class Pairs(Dataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        return self.x[index], self.y[index]


class Named(Pairs):
    def __getitem__(self, i):
        """One sample."""
        label = self.y[i]
        return {"features": self.x[i], "label": label}


class Single(Pairs):
    def __getitem__(self, i):
        return self.x[i]


class Noisy(Pairs):
    def __getitem__(self, i):
        return self.x[i] + torch.rand(()), self.y[i]


class Shifted(Pairs):
    def __getitem__(self, i):
        i = (i + 1) % ROWS
        return self.x[i], self.y[i]


class Computed(Pairs):
    noise = property(lambda self: torch.rand(ROWS))

    def __getitem__(self, i):
        return self.x[i], self.noise[i]


def layout(batch):
    if isinstance(batch, torch.Tensor):
        return batch.dtype, batch.shape, batch.is_contiguous()
    return type(batch), [*map(layout, batch.values() if isinstance(batch, dict) else batch)]


def batches_at_once(dataset):
    epochs = []
    for wrap in (lambda loader: loader, autohalf.loader):
        autohalf.reset()
        autohalf.configure(workers=0)
        torch.manual_seed(0)
        epochs.append(list(wrap(DataLoader(dataset, batch_size=4, shuffle=True))))
    torch.testing.assert_close(*epochs, rtol=0, atol=0)
    assert layout(epochs[0]) == layout(epochs[1])
    return events()["batches indexed at once"]


@st.composite
def columns(draw):
    shape = (ROWS, *draw(st.lists(st.integers(1, 3), max_size=2)))
    values = np.arange(np.prod(shape)).astype(draw(st.sampled_from("?Bilefd")))
    column = values.reshape(shape, order=draw(st.sampled_from("CF")))
    return draw(st.sampled_from([column, torch.from_numpy(column)]))


@hypothesis.settings(max_examples=60)
@hypothesis.given(st.sampled_from([Pairs, Named, Single]), columns(), columns(), st.booleans())
def test_rows_of_tensors_and_arrays(kind, x, y, is_split):
    dataset = Subset(kind(x, y), np.arange(ROWS)[::-1]) if is_split else kind(x, y)
    assert batches_at_once(dataset) == 3


def test_a_part_of_a_tensor_dataset():
    parts = torch.utils.data.random_split(TensorDataset(torch.randn(ROWS, 3), torch.arange(ROWS)), [8, 2])
    assert batches_at_once(parts[0]) == 2


@pytest.mark.parametrize(
    "dataset",
    [
        *(kind(torch.arange(ROWS), torch.arange(ROWS)) for kind in (Noisy, Shifted, Computed)),
        Pairs(list(range(ROWS)), torch.arange(ROWS)),
        Single([torch.ones(2)] * ROWS, None),
        Single(dict(enumerate(torch.eye(ROWS))), None),
        Subset(Pairs(torch.arange(ROWS), torch.arange(ROWS)), [-1, 0]),
    ],
)
def test_other_datasets_are_read_sample_by_sample(dataset):
    assert batches_at_once(dataset) == 0


def test_a_batch_is_a_copy_of_the_present_data():
    autohalf.configure()
    batches = iter(autohalf.loader(DataLoader(dataset := Single(torch.zeros(ROWS), None), batch_size=4)))
    next(batches).add_(5)
    assert not dataset.x.any()
    dataset.x = torch.ones(ROWS)
    assert next(batches).all() and events()["batches indexed at once"] == 2
