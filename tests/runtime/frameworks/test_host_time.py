"""What spares the host time and waits under the Trainer changes no mode, log or batch."""

import copy
import dataclasses
import functools
import math
import pickle
import types

import pytest
import torch
from torch import nn

from autohalf.runtime.data.loading import WatchfulLoader
from autohalf.runtime.frameworks import batch_copies, logged_loss, overrides, training_mode
from autohalf.runtime.frameworks.transformers import _count_operations


class Freezing(nn.Sequential):
    def train(self, mode=True):
        self.calls = getattr(self, "calls", 0) + 1
        super().train(mode)
        self[0].eval()
        return self


def modes_after_each_switch():
    shared, patched, calls = nn.Dropout(), nn.Linear(1, 1), []
    patched.train = calls.append
    model = nn.Sequential(nn.Sequential(nn.Sequential(nn.Dropout())), nn.Sequential(Freezing(shared)), shared)
    model[0].add_module("absent", None)
    seen = []
    for change in (tuple, tuple, model[0][0][0].eval, model.eval, lambda: model[0][0].append(patched), tuple):
        change()
        assert model.train() is model
        seen.append([part.training for part in model.modules()])
    return seen, model[1][0].calls, calls


def test_train_has_its_usual_effects():
    expected = modes_after_each_switch()
    training_mode.skip_idle_switches()
    assert modes_after_each_switch() == expected
    assert training_mode._would_change_nothing(nn.Sequential(nn.Sequential(nn.Linear(1, 1))), True)
    with pytest.raises(ValueError, match="boolean"):
        nn.Dropout().train(1)


LOOP = """
def run(self, step, losses, total):
    kinds = set()
    for loss in losses:
        loss = step(loss)
        kinds.add(type(loss).__name__)
        if self.args.logging_nan_inf_filter and (torch.isnan(loss) or torch.isinf(loss)):
            total += total / (1 + self.state.global_step - self._globalstep_last_logged)
        elif total.device == loss.device:
            ADDITION
        self.state.global_step += 1
    return total, kinds
"""


@pytest.mark.parametrize("addition", ["total += loss", "total = total + loss"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_loss_that_is_not_finite_is_logged_as_the_trainer_logs_it(addition, dtype, graph_device):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    namespace = {"__name__": "transformers.trainer", "torch": torch}
    exec(LOOP.replace("ADDITION", addition), namespace)

    def run(make_step):
        options, state = types.SimpleNamespace(logging_nan_inf_filter=True), types.SimpleNamespace(global_step=3)
        trainer = types.SimpleNamespace(args=options, state=state, _globalstep_last_logged=2)
        losses = torch.tensor([0.3, math.nan, 1.7, -math.inf, 0.9], dtype=dtype, device=device)
        return namespace["run"](trainer, make_step(trainer), losses, torch.zeros((), device=device))

    found, kinds = run(lambda trainer: functools.partial(logged_loss.without_a_wait, trainer, torch.clone))
    assert torch.equal(found, run(lambda _: torch.clone)[0]) and type(found) is torch.Tensor and kinds == {"_Unchecked"}
    assert type(logged_loss.without_a_wait(None, torch.clone, found)) is torch.Tensor


def test_parameters_are_counted_anew_only_when_the_model_changes():
    class Model(nn.Sequential):
        def num_parameters(self, exclude_embeddings=False):
            asked.append(len(self))
            return sum(weight.numel() for weight in self.parameters())

    model, counts, asked = Model(nn.Linear(1, 1)), {}, []

    def operations(tokens):
        trainer = types.SimpleNamespace(model=model)
        return _count_operations(counts, trainer, lambda n: n * model.num_parameters(exclude_embeddings=True), tokens)

    assert [operations(1), operations(5)] == [2, 10]
    model.append(nn.Linear(1, 1))
    assert [operations(1), operations(5)] == [4, 20]
    assert asked == [1, 2] and "num_parameters" not in vars(model)


def test_a_class_that_is_patched_later_is_heeded():
    class Driver:
        def step(self):
            return 1

        clip = step

    driver = Driver()
    overrides.override(driver, "step", lambda step: 10 * step())
    overrides.override_inherited((Driver.__module__.partition(".")[0],), driver, "clip", lambda _: "ours")
    assert (driver.step(), driver.clip()) == (10, "ours")
    Driver.step = Driver.clip = lambda _: 2
    assert (driver.step(), driver.clip()) == (20, 2)


def test_a_patch_may_call_a_saved_method_and_itself():
    class Driver:
        def step(self, halves=0):
            return 1

    driver = Driver()
    overrides.override(driver, "step", lambda step, *args: step(*args) + 100)
    saved = driver.step
    Driver.step = lambda self, halves=0: self.step(halves - 1) if halves else 2 * saved()
    assert (driver.step(), driver.step(1), saved()) == (102, 202, 1)
    again = driver.step
    Driver.step = lambda self: 3 * again()
    assert driver.step() == 106 and copy.deepcopy(driver).step() == 106


def test_a_patch_under_the_librarys_name_is_not_taken_for_its_method():
    class Driver:
        clip = functools.wraps(torch.nn.utils.clip_grad_norm_)(lambda _: "the script's")

    overrides.override_inherited(("torch",), driver := Driver(), "clip", lambda _: "ours")
    assert driver.clip() == "the script's"


@pytest.mark.parametrize("place", ["cpu", "cuda" if torch.cuda.is_available() else "meta"])
def test_only_batches_on_the_cpu_are_pinned(place, monkeypatch):
    if not torch.cuda.is_available():
        monkeypatch.setattr("autohalf.runtime.data.batches.pinned_copy", torch.clone)
    config = dataclasses.make_dataclass("Config", ["non_blocking"])(False)
    accelerator = types.SimpleNamespace(dataloader_config=config, device_placement=True, device=torch.device("cuda"))

    def prepare(loader):
        assert accelerator.dataloader_config.non_blocking
        return torch.utils.data.DataLoader(
            loader.dataset, 2, collate_fn=loader.collate_fn, pin_memory=loader.pin_memory
        )

    loader = batch_copies.prepare_loader(accelerator, prepare, WatchfulLoader(torch.ones(4, 3, device=place), 2))
    batch = next(iter(loader))
    assert not loader.pin_memory and batch.device.type == place
    assert not torch.cuda.is_available() or batch.is_pinned() == (place == "cpu")


class Refilling:
    def __init__(self):
        self.buffer, self.factor = torch.zeros(1), 1

    def __call__(self, value):
        return {"x": [self.buffer.fill_(self.factor * value)]}


def test_a_pinned_buffer_that_a_collator_refills_is_not_copied_from(monkeypatch):
    collator = batch_copies._Unpinning(own := Refilling())
    collator.factor = 2
    assert collator(1)["x"][0] is own.buffer and collator.factor == own.factor == 2
    assert type(pickle.loads(pickle.dumps(collator))) is type(copy.deepcopy(collator)) is type(collator)
    monkeypatch.setattr(torch.Tensor, "is_pinned", lambda tensor: tensor is own.buffer)
    assert [batch["x"][0].item() for batch in [collator(1), collator(2)]] == [2, 4]
