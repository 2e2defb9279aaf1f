import importlib.util
import pickle
import sys

import hydra.utils
import lightning as L
import lightning_training  # noqa: F401
import torch
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.plugins import Precision
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import nn
from torch.utils.data import DataLoader

import cases
from cases import ROWS, build, case, loss_of

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
USUAL = QUIET | {"max_epochs": 1}
PLUGIN = "lightning.pytorch.plugins.Precision"


class Task(L.LightningModule):
    def __init__(self, fused: bool = False):
        super().__init__()
        self.net, self.fused = build(), fused

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.net(batch["x"]), batch["labels"])

    def train_dataloader(self):
        return DataLoader(ROWS, batch_size=8)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.01, fused=self.fused)


def fitted(trainer, task=None):
    pickle.loads(pickle.dumps(trainer))  # as ddp_spawn does
    trainer.fit(task := task or Task())
    return outcome(trainer, task)


def outcome(trainer, task):
    trainer.save_checkpoint("last.ckpt")
    saved = torch.load("last.ckpt", weights_only=False)
    kept = [str(type(trainer).__mro__), trainer.max_epochs, list(saved["state_dict"]), list(saved["callbacks"])]
    return {"loss": loss_of(task.net), "kept": [*kept, trainer.precision]}


class Short(L.Trainer):
    def __init__(self, epochs):
        super().__init__(max_epochs=epochs, **QUIET)


@case()
def subclass_without_precision():
    return fitted(Short(2))


class Exact(L.Trainer):
    def __init__(self, **options):
        super().__init__(precision="64-true", **options)


@case()
def subclass_with_its_own_precision():
    return fitted(Exact(**USUAL))


class Dated(L.Trainer):
    def __init__(self):
        super(self.__class__, self).__init__(**USUAL)


@case()
def subclass_that_uses_its_class():
    return fitted(Dated())


@case()
def precision_plugin():
    return fitted(L.Trainer(plugins=Precision(), **USUAL))


@case()
def plugin_in_a_strategy():
    return fitted(L.Trainer(strategy=SingleDeviceStrategy(precision_plugin=Precision()), accelerator="cpu", **USUAL))


@case()
def own_fused_optimizer_with_clipping():
    return fitted(L.Trainer(gradient_clip_val=0.1, **USUAL), Task(fused=True))


def from_hydra(**config):
    trainer = hydra.utils.instantiate(config | USUAL)
    trainer.fit(task := Task())
    return outcome(trainer, task)


@case()
def made_by_hydra():
    return from_hydra(_target_="lightning.Trainer")


@case()
def subclass_made_by_hydra():
    return from_hydra(_target_="__main__.Exact")


class ByName(L.Trainer):
    def __init__(self, **options):
        L.Trainer.__init__(self, max_epochs=2, **options)


@case()
def subclass_that_calls_its_base_by_name():
    return fitted(ByName(**QUIET))


@case()
def plugin_made_by_hydra():
    return from_hydra(_target_="lightning.Trainer", plugins=[{"_target_": PLUGIN}])


def with_fabric(fabric):
    net = build()
    net, optimizer = fabric.setup(net, torch.optim.SGD(net.parameters(), 0.1))
    for batch in fabric.setup_dataloaders(DataLoader(ROWS, batch_size=8)):
        fabric.backward(nn.functional.cross_entropy(net(batch["x"]), batch["labels"]))
        optimizer.step()
        optimizer.zero_grad()
    kept = [str(type(fabric)), list(net.state_dict())]
    return {"loss": loss_of(net), "kept": [*kept, fabric.strategy.precision.precision]}


class OneDevice(L.Fabric):
    def __init__(self, accelerator):
        super().__init__(accelerator=accelerator, devices=1)


@case()
def fabric_subclass():
    return with_fabric(OneDevice("cpu"))


@case()
def fabric_plugin():
    return with_fabric(L.Fabric(plugins=[L.fabric.plugins.Precision()], devices=1))


def launched(*flags):
    sys.argv[1:] = ["fit", *flags]
    cli = LightningCLI(Task, None, None, None, L.Trainer, USUAL, 0)
    result = outcome(cli.trainer, cli.model)
    return result | {"kept": [*result["kept"], str(cli.config), cli.trainer_class is L.Trainer]}


def command_line():
    return launched("--trainer.max_epochs", "2")


def command_line_with_fp32():
    return launched("--trainer.precision", "32-true")


def command_line_with_a_plugin():
    return launched("--trainer.plugins", PLUGIN)


if importlib.util.find_spec("jsonargparse"):  # LightningCLI needs it
    case(compile="blocks")(command_line)
    case()(command_line_with_fp32)
    case()(command_line_with_a_plugin)
cases.run_all()
