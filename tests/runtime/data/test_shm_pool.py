import collections

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset

import autohalf
from autohalf.runtime.data import shm_pool

Pair = collections.namedtuple("Pair", "first second")


class Pictures(Dataset):
    def __len__(self):
        return 45

    def __getitem__(self, index):
        picture = torch.arange(3 * 160 * 160.0).view(160, 160, 3).permute(2, 0, 1) + index
        extras = {"mask": np.full((257, 1023), index % 2 == 0), "name": f"n{index}", "pair": Pair(picture, 1.5)}
        return picture, index, extras, picture.to(torch.float64 if index % 4 else torch.float32)


def delivered(batch):
    """What the pinning thread does."""
    if isinstance(batch, shm_pool.PooledBatch):
        return batch.pin_memory()
    if type(batch) is dict:
        return {key: delivered(value) for key, value in batch.items()}
    return list(map(delivered, batch)) if type(batch) is list else batch


def assert_same(found, expected):
    assert len(found) == len(expected)
    for ours, theirs in zip(found, expected, strict=True):
        assert ours[2].pop("name") == theirs[2].pop("name") and type(ours[2]["pair"]) is Pair
        assert type(ours) is list and ours[0].stride() == theirs[0].stride()
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize("is_prompt", [True, False])
def test_batches_are_the_default_ones_however_late_they_are_taken(is_prompt, monkeypatch):
    monkeypatch.setattr(shm_pool, "pinned_copy", torch.Tensor.clone)
    monkeypatch.setattr(shm_pool, "SPARE_SHARED_MEMORY", 1)
    expected = list(DataLoader(Pictures(), 4, num_workers=1))
    lent, found = [], []
    for batch in DataLoader(Pictures(), 4, num_workers=1, collate_fn=shm_pool.collate_into_pool):
        lent.append(batch)
        found += [delivered(batch)] if is_prompt else []
    assert_same(found or list(map(delivered, lent)), expected)
    slabs = [batch[0].buffer.data_ptr() for batch in lent if isinstance(batch[0], shm_pool.PooledBatch)]
    assert len(set(slabs)) <= shm_pool.MAX_BUFFERS and len(slabs) == (11 if is_prompt else 4)


def test_scarce_shared_memory_is_not_held(monkeypatch):
    monkeypatch.setattr(shm_pool, "SPARE_SHARED_MEMORY", 1 << 40)
    loader = DataLoader(Pictures(), 4, num_workers=1, collate_fn=shm_pool.collate_into_pool)
    assert type(next(iter(loader))[0]) is torch.Tensor


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}])
def test_a_converted_loader_delivers_the_same_batches(options):
    torch.cuda.init()
    autohalf.configure(workers=2)
    loader = autohalf.loader(DataLoader(Pictures(), 4, **options))
    next(iter(loader))  # an epoch that is broken off leaves batches on their way
    found = list(loader)
    assert found[-2][0].is_pinned() and loader.collate_fn is torch.utils.data.default_collate
    # torch's own workers stack mixed dtypes in the first one's, and its main process in the widest.
    assert_same([batch[:3] for batch in found], [batch[:3] for batch in DataLoader(Pictures(), 4)])
