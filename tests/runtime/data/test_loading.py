import os
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler

import autohalf
from helpers import convert, user_environment, write

pytestmark = pytest.mark.filterwarnings(
    "ignore:This DataLoader will create", "ignore:This process .* is multi-threaded"
)
SETTINGS = {"offset": 0}


class Numbers(Dataset):
    def __len__(self):
        return 40

    def __getitem__(self, index):
        return self.value(index), os.getpid()

    def value(self, index):
        return index + SETTINGS["offset"]


class Counting(Numbers):
    reads = 0

    def value(self, index):
        self.reads += 1
        return self.reads


class CountingLate(Numbers):
    def __init__(self):
        self.bad = []

    def value(self, index):
        if index in (25, 33):
            self.bad.append(index)
        return len(self.bad)


class OwnGenerator(Numbers):
    def __init__(self, generator):
        self.generator = generator

    def value(self, index):
        return self.generator.random()


class OpenFile(Numbers):
    def __init__(self):
        self.file = open(__file__, "rb")  # noqa: SIM115

    def value(self, index):
        return self.file.read(1)[0]


class Stream(IterableDataset):
    def __iter__(self):
        return ((index, os.getpid()) for index in range(40))


def read(loader, epochs=2, each_batch=lambda: None):
    """The values in order, and the share of them that came from workers."""
    torch.manual_seed(0)
    values, processes = [], []
    for _ in range(epochs):
        for value, process in loader:
            values += value.tolist()
            processes += process.tolist()
            each_batch()
    return values, sum(process != os.getpid() for process in processes) / len(processes)


@pytest.fixture(autouse=True)
def two_workers():
    autohalf.configure(workers=2)
    SETTINGS["offset"] = 0


@pytest.mark.parametrize(
    "options", [{"shuffle": True}, {"drop_last": True}, {"sampler": list(range(39, 0, -1))}], ids=str
)
def test_workers_deliver_the_same_samples_in_the_same_order(options):
    expected, _ = read(DataLoader(Numbers(), batch_size=3, **options))
    state = torch.get_rng_state()
    found, from_workers = read(autohalf.loader(DataLoader(Numbers(), batch_size=3, **options)))
    assert found == expected and from_workers > 0.8 and torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (Counting, "state changes"),
        (CountingLate, "state changes"),
        (lambda: OwnGenerator(np.random.default_rng(0)), "generator of its own"),
        (lambda: OwnGenerator(random.Random(0)), "generator of its own"),
        (OpenFile, "open file"),
        (Stream, "iterable"),
    ],
)
def test_unsafe_datasets_give_what_they_gave(make, reason):
    assert read(autohalf.loader(DataLoader(make(), batch_size=3)))[0] == read(DataLoader(make(), batch_size=3))[0]
    assert reason in autohalf.report()["notes"][0]


def test_a_change_in_the_middle_of_an_epoch_is_seen_at_once():
    def offsets(loader):
        SETTINGS["offset"], steps = 0, iter(range(100))
        return read(loader, each_batch=lambda: SETTINGS.update(offset=100 * (next(steps) > 5)))[0]

    assert offsets(autohalf.loader(DataLoader(Numbers(), batch_size=3))) == offsets(DataLoader(Numbers(), batch_size=3))


def test_a_change_between_epochs_keeps_the_workers():
    loader = autohalf.loader(DataLoader(Numbers(), batch_size=2))
    read(loader, epochs=1)
    SETTINGS["offset"] = 100
    values, from_workers = read(loader, epochs=1)
    assert values == list(range(100, 140)) and from_workers > 0.8


def test_a_sampler_that_follows_training_is_not_asked_ahead():
    class Following(Sampler):
        def __iter__(self):
            for _ in range(12):
                yield len(seen)

    seen = []
    loader = autohalf.loader(DataLoader(Numbers(), sampler=Following()))
    assert read(loader, epochs=1, each_batch=lambda: seen.append(1))[0] == list(range(12))


def test_augmentation_differs_between_workers_and_epochs():
    class Augmented(Numbers):
        def value(self, index):
            return np.random.rand() + random.random()

    values, from_workers = read(autohalf.loader(DataLoader(Augmented(), batch_size=2)))
    assert len(set(values)) == 80 and from_workers > 0.8


def test_a_batch_that_cannot_be_pickled():
    loader = autohalf.loader(DataLoader(range(12), batch_size=2, collate_fn=lambda items: (item for item in items)))
    assert [item for batch in loader for item in batch] == list(range(12))


def test_the_datasets_own_error_reaches_the_script():
    class Broken(Numbers):
        def value(self, index):
            return {20: None}[0] if index == 20 else index

    with pytest.raises(KeyError):
        read(autohalf.loader(DataLoader(Broken(), batch_size=2)))


def test_a_cheap_loader_gets_no_workers_by_default():
    autohalf.configure()
    assert read(autohalf.loader(DataLoader(Numbers(), batch_size=2)))[1] == 0


@pytest.mark.gpu
@pytest.mark.parametrize("where", ["held", "made"])
def test_gpu_tensors_in_the_dataset(where):
    class OnGpu(Numbers):
        table = torch.arange(40, device="cuda" if where == "held" else "cpu")

        def value(self, index):
            return self.table[index].cuda()

    assert read(autohalf.loader(DataLoader(OnGpu(), batch_size=3)), epochs=1) == (list(range(40)), 0)


@pytest.mark.gpu
def test_batches_are_pinned_and_keep_their_types():
    torch.cuda.init()
    loader = autohalf.loader(
        DataLoader(range(20), batch_size=2, collate_fn=lambda items: (torch.tensor(items), "text"))
    )
    assert all(type(batch) is tuple and batch[0].is_pinned() for batch in loader)


SPAWNED = """
import multiprocessing, os, torch
multiprocessing.set_start_method("spawn", force=True)
SHIFT = 0
class Data(torch.utils.data.Dataset):
    def __len__(self): return 8
    def __getitem__(self, index): return torch.tensor([float(index + SHIFT)]), os.getpid()
def main():
    model, values, elsewhere = torch.nn.Linear(1, 1), [], False
    for x, process in torch.utils.data.DataLoader(Data()):
        model(x).sum().backward()
        values.append(int(x)); elsewhere |= int(process) != os.getpid()
    print(values, elsewhere)
"""


@pytest.mark.parametrize(
    ("ending", "first", "uses_workers"),
    [
        ("main()", 0, False),
        ("if __name__ == '__main__': main()", 0, True),
        ("if __name__ == '__main__': SHIFT = 5; main()", 5, False),
    ],
)
@pytest.mark.slow
def test_under_spawn(ending, first, uses_workers, project):
    write({"train.py": f"{SPAWNED}{ending}\n"})
    convert(workers=1)
    done = subprocess.run(
        [sys.executable, "train.py"], capture_output=True, text=True, env=user_environment(), check=True
    )
    assert done.stdout == f"{list(range(first, first + 8))} {uses_workers}\n"
