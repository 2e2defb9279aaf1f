"""Runs under Lightning and Fabric that are long enough for every fast path."""

import unittest.mock

import lightning as L
import torch
import torchmetrics
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.utils.data import DataLoader

from autohalf.runtime.core.state import runtime
from cases import ADAM, FASTEST, ROWS, TINY, build, case, loss_of

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
USUAL = QUIET | {"max_epochs": 3, "enable_checkpointing": False}


class Task(L.LightningModule):
    def __init__(self, factor=1.0):
        super().__init__()
        self.net, self.factor, self.backward_calls = build(), factor, 0

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch):
        loss = nn.functional.cross_entropy(self(batch["x"]), batch["labels"])
        self.log("loss", loss, on_epoch=True, batch_size=8)
        return self.factor * loss

    def validation_step(self, batch):
        self.log("validation", nn.functional.cross_entropy(self.net(batch["x"]), batch["labels"]), batch_size=8)

    def backward(self, loss):
        self.backward_calls += 1
        loss.backward()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), **ADAM)


def saving(folder):
    callback = ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
    return USUAL | {"enable_checkpointing": True, "callbacks": [callback]}


def fitted(trainer, task, start=None):
    loader = DataLoader(ROWS, batch_size=8)
    trainer.fit(task, loader, loader, ckpt_path=start and f"{start}/epoch=0.ckpt")
    trainer.save_checkpoint("last.ckpt")
    saved = torch.load("last.ckpt", weights_only=False)
    kept = [sorted(saved), list(saved["state_dict"]), sorted(saved.get("MixedPrecision", ())), trainer.precision]
    kept += [task.backward_calls + 4 * bool(start), sorted(trainer.callback_metrics)]
    return {"loss": loss_of(task.net), "logged": [trainer.callback_metrics["validation"].item()], "kept": kept}


@case(resumes=True, compile="blocks", **FASTEST)
def trainer(folder, start):
    return fitted(L.Trainer(gradient_clip_val=0.5, **saving(folder)), Task(), start)


@case(level="O2", dtype="fp16", graphs=True)
def trainer_in_our_fp16():
    return fitted(L.Trainer(accumulate_grad_batches=2, gradient_clip_val=0.5 * TINY, **USUAL), Task(TINY))


@case(level="O2", dtype="fp16", loss_scale=2.0**60)
def trainer_skips_steps_after_an_overflow():
    """No weight may move, not even by its decay. So the original, which skips nothing, gets a rate of zero."""
    task, rate = Task(), 0.1 if runtime.recipe else 0.0
    task.configure_optimizers = lambda: torch.optim.AdamW(task.parameters(), rate, weight_decay=1)
    return fitted(L.Trainer(**USUAL | {"max_epochs": 1}), task)


def fp16_plugin():
    """On a CPU, `precision="16-mixed"` would mean bf16."""
    return MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 2.0**24))


@case(resumes=True, takeover=True, **FASTEST)
def trainer_with_fp16_taken_over(folder, start):
    return fitted(L.Trainer(plugins=fp16_plugin(), gradient_clip_val=0.5 * TINY, **saving(folder)), Task(TINY), start)


@case(**FASTEST)
def trainer_with_bf16_kept():
    return fitted(L.Trainer(precision="bf16-mixed", **USUAL), Task())


class Manual(Task):
    def __init__(self):
        super().__init__(TINY)
        self.automatic_optimization = False

    def training_step(self, batch):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch))
        self.optimizers().step()


@case(level="O2", dtype="fp16", graphs=True)
def trainer_with_manual_optimization():
    return fitted(L.Trainer(**USUAL), Manual())


class Layers(Task):
    """It is the network itself, and has a metric that changes at every step."""

    def __init__(self):
        super().__init__()
        self.net, self.total = nn.ModuleList(self.net), torchmetrics.SumMetric()

    def forward(self, x):
        for layer in self.net:
            x = layer(x)
        return x

    def training_step(self, batch):
        self.total(loss := super().training_step(batch))
        return loss

    def validation_step(self, batch):
        self.log("validation", nn.functional.cross_entropy(self(batch["x"]), batch["labels"]), batch_size=8)


@case(**FASTEST)
def module_that_is_the_network():
    return fitted(L.Trainer(**USUAL), Layers())


class Scheduled(Layers):
    def forward(self, x):
        return super().forward(x * (1 + self.global_step / 4))


@case(**FASTEST)
def module_that_reads_the_trainer():
    return fitted(L.Trainer(**USUAL), Scheduled())


@case(level="O2", graphs=True)
def trainer_with_ddp():
    try:
        with unittest.mock.patch("torch.cuda.get_device_capability", lambda _: (0, 0)):  # for emulated graphs
            return fitted(L.Trainer(strategy="ddp", devices=1, **USUAL), Layers())
    finally:
        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()


def with_fabric(fabric, folder=None, start=None, factor=1.0):
    net = build()
    net, optimizer = fabric.setup(net, torch.optim.AdamW(net.parameters(), **ADAM))
    loader, state = fabric.setup_dataloaders(DataLoader(ROWS, batch_size=8)), {"net": net, "optimizer": optimizer}
    if start:
        fabric.load(f"{start}/state.pt", state)
    for epoch in range(bool(start), 3):
        for batch in loader:
            fabric.backward(factor * nn.functional.cross_entropy(net(batch["x"]), batch["labels"]))
            norm = fabric.clip_gradients(net, optimizer, max_norm=0.5 * factor)
            optimizer.step()
            optimizer.zero_grad()
        if folder and epoch == 0:
            fabric.save(f"{folder}/state.pt", state)
    return {"loss": loss_of(net), "logged": [norm.item()], "kept": [list(net.state_dict())]}


@case(resumes=True, compile="blocks", **FASTEST)
def fabric(folder, start):
    return with_fabric(L.Fabric(accelerator="cpu"), folder, start)


@case(level="O2", dtype="fp16", graphs=True)
def fabric_in_our_fp16():
    return with_fabric(L.Fabric(accelerator="cpu"), factor=TINY)


@case(takeover=True, **FASTEST)
def fabric_with_bf16_taken_over():
    return with_fabric(L.Fabric(accelerator="cpu", precision="bf16-mixed"))
