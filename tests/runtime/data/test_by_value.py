import collections
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, IterableDataset

import autohalf
from autohalf.runtime.data import by_value, shm_pool

Batch = collections.namedtuple("Batch", "inputs targets extras")
DTYPES = [torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.complex64]


def collate(samples):
    tokens = torch.tensor(samples)[:, None] + torch.arange(6)
    extras = {"large": torch.ones(by_value.SMALL_BYTES), "empty": torch.ones(0), "sparse": tokens.to_sparse(), "n": 1}
    return Batch(tokens[:, :-1], tokens[:, 1:], extras)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(10))


@pytest.mark.parametrize("dataset", [list(range(10)), Stream()], ids=["indexed", "iterable"])
@pytest.mark.parametrize("options", [{}, {"persistent_workers": True}])
def test_a_scripts_own_workers_deliver_the_same_batches(dataset, options):
    autohalf.configure()
    loader = autohalf.loader(DataLoader(dataset, 4, num_workers=1, collate_fn=collate, **options))
    for _ in range(2):
        found = list(loader)
        torch.testing.assert_close(found, list(DataLoader(dataset, 4, collate_fn=collate)), rtol=0, atol=0)
    batch = found[0]
    assert type(batch) is Batch and loader.collate_fn is collate
    assert batch.inputs.is_shared() == bool(options) and batch.extras["large"].is_shared()
    batch.inputs[0, 1] = -1
    assert batch.targets[0, 0] == -1


def test_small_samples_are_stacked_outside_shared_memory():
    pictures = [torch.rand(5, 4, 3).permute(2, 0, 1) for _ in range(2)]
    collate = by_value.CollateByValue(shm_pool.collate_into_pool)
    (found,), (expected,) = (DataLoader(pictures, 2, num_workers=1, collate_fn=how) for how in (collate, None))
    assert not found.is_shared() and found.stride() == expected.stride() and torch.equal(found, expected)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.sampled_from(DTYPES), st.lists(st.integers(1, 5), max_size=3), st.integers(0, 3), st.booleans())
def test_a_view_keeps_its_values_and_its_layout(dtype, shape, start, is_permuted):
    view = (9 * torch.rand(8, *shape) - 1).to(dtype)[start::2]
    view = view.movedim(0, -1) if is_permuted else view
    found = pickle.loads(pickle.dumps(by_value.ByValue(view)))
    assert (found.stride(), found.storage_offset()) == (view.stride(), view.storage_offset())
    assert found.dtype == dtype and torch.equal(found, view) and not view.is_shared()


def test_persistent_workers_see_what_the_script_writes_to_their_datasets_tensors():
    autohalf.configure()
    options = {"batch_size": None, "num_workers": 1, "persistent_workers": True}
    loader = autohalf.loader(DataLoader([torch.zeros(1)], **options))
    assert [float(offset.add_(1)) for _ in range(3) for offset in loader] == [1, 2, 3]
