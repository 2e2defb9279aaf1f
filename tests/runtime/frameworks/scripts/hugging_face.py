import dataclasses
import importlib
import os
import unittest.mock

import datasets
import hugging_face_training  # noqa: F401
import torch
import transformers
import trl
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from torch import nn
from torch.utils.data import DataLoader

import cases
from cases import ROWS, build, case, loss_of

USUAL = {"output_dir": "out", "max_steps": 2, "report_to": "none", "save_strategy": "no", "disable_tqdm": True}
IN_FP32 = USUAL | {"bf16": False, "per_device_train_batch_size": 2, "learning_rate": 1e-3}
OURS = ("dataloader_num_workers", "distributed_state")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = build()

    def forward(self, x, labels):
        return {"loss": nn.functional.cross_entropy(self.net(x), labels)}


def trained(trainer, *kept):
    loss = trainer.train().training_loss
    values = {name: value for name, value in vars(trainer.args).items() if name not in OURS}
    classes = [str(type(trainer).__mro__), str(type(trainer.args))]
    kept = [values, classes, list(trainer.model.state_dict()), list(trainer.model_wrapped.state_dict()), *kept]
    return {"loss": loss, "kept": kept}


class Distilling(transformers.TrainingArguments):
    def __init__(self, *args, temperature=2, **kwargs):
        super().__init__(*args, **kwargs)
        self.temperature = temperature


@case()
def arguments_with_own_init():
    options = Distilling(temperature=7, **USUAL)
    trainer = transformers.Trainer(Model(), options, train_dataset=ROWS)
    return trained(trainer, trainer.args is options)


@dataclasses.dataclass
class Scaling(transformers.TrainingArguments):
    def __post_init__(self):
        super().__post_init__()
        self.learning_rate *= 100


@case()
def arguments_that_scale_the_rate():
    return trained(transformers.Trainer(Model(), Scaling(optim="adamw_torch", **USUAL), train_dataset=ROWS))


class Building(transformers.Trainer):
    def __init__(self, rate, model):
        super().__init__(model, transformers.TrainingArguments(learning_rate=rate, **USUAL), train_dataset=ROWS)


@case()
def subclass_that_builds_its_arguments():
    return trained(Building(0.01, Model()))


class ByName(transformers.Trainer):
    def __init__(self, options=None):
        options = options or transformers.TrainingArguments(**USUAL)
        transformers.Trainer.__init__(self, Model(), options, train_dataset=ROWS)


@case()
def subclass_that_calls_its_base_by_name():
    return trained(ByName(transformers.TrainingArguments(**USUAL)))


@case()
def subclass_that_hides_its_arguments():
    return trained(ByName())


class Naming(transformers.Trainer):
    def training_step(self, model, *args, **kwargs):
        self.seen.append([name for name, _ in model.named_parameters()])
        return super().training_step(model, *args, **kwargs)


@case(compile="blocks")
def names_seen_in_a_training_step():
    trainer = Naming(Model(), transformers.TrainingArguments(**USUAL | {"max_steps": 6}), train_dataset=ROWS)
    trainer.seen = []
    return trained(trainer, trainer.seen)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(ROWS)


@case(workers=1)
def iterable_evaluation_set():
    options = transformers.TrainingArguments(**USUAL)
    trainer = transformers.Trainer(Model(), options, train_dataset=ROWS, eval_dataset=Stream())
    return trained(trainer, options.dataloader_num_workers)


@case()
def sft_from_a_name():
    texts = datasets.Dataset.from_dict({"text": ["a b c d", "c d e f"] * 2})
    return trained(trl.SFTTrainer(model="tiny", args=trl.SFTConfig(max_length=6, **IN_FP32), train_dataset=texts))


def workers_with(collator):
    trainer = transformers.Trainer(Model(), transformers.TrainingArguments(**USUAL), collator, [{"input_ids": [2, 3]}])
    workers = trainer.args.dataloader_num_workers
    return {"loss": 0, "kept": [], "workers": workers}


@case(workers=1)
def padding_collator():
    return workers_with(transformers.DataCollatorWithPadding(transformers.AutoTokenizer.from_pretrained("tiny")))


class Counting:
    calls = 0

    def __call__(self, rows):
        self.calls += 1


@case(workers=1)
def collator_with_state():
    return workers_with(Counting())


@case()
def dpo_by_position():
    pairs = datasets.Dataset.from_dict({"prompt": ["a b"] * 4, "chosen": [" c d"] * 4, "rejected": [" e f"] * 4})
    model = transformers.AutoModelForCausalLM.from_pretrained("tiny")
    return trained(trl.DPOTrainer(model, None, trl.DPOConfig(beta=0.3, **IN_FP32), train_dataset=pairs))


def no_reward(completions, **columns):
    """Sampled completions may differ with rounding, and so would any other loss."""
    return [0.0] * len(completions)


@case()
def grpo():
    options = trl.GRPOConfig(num_generations=2, max_completion_length=3, **IN_FP32)
    prompts = datasets.Dataset.from_dict({"prompt": ["a b", "c d"] * 2})
    return trained(trl.GRPOTrainer("tiny", no_reward, options, prompts))


def never_run(worker):
    raise AssertionError("the original has no workers to set up")


def accelerated(accelerator):
    net = build()
    loader = DataLoader(ROWS, batch_size=8, worker_init_fn=never_run)
    net, optimizer, loader = accelerator.prepare(net, torch.optim.SGD(net.parameters(), 0.1), loader)
    for batch in loader:
        accelerator.backward(nn.functional.cross_entropy(net(batch["x"]), batch["labels"]))
        optimizer.step()
        optimizer.zero_grad()
    names = [list(net.state_dict()), list(accelerator.get_state_dict(net)), list(dict(net.named_parameters()))]
    kept = [*names, str(type(net)), str(type(accelerator)), accelerator.gradient_accumulation_steps]
    kept.append(accelerator.mixed_precision)
    return {"loss": loss_of(net), "kept": kept, "workers": loader.num_workers}


@case(workers=1)
def accelerator_by_position():
    return accelerated(Accelerator(True, False, "no", 2))


class Accumulating(Accelerator):
    def __init__(self, steps):
        super().__init__(gradient_accumulation_steps=steps)


@case()
def accelerator_subclass():
    return accelerated(Accumulating(2))


@case()
def accelerator_after_another():
    importlib.import_module("accelerate").Accelerator()  # as a library would, unconverted
    return accelerated(Accelerator())


@case()
def trainer_launched_in_fp32():
    with unittest.mock.patch.dict(os.environ, ACCELERATE_MIXED_PRECISION="no"):
        return trained(transformers.Trainer(Model(), transformers.TrainingArguments(**USUAL), train_dataset=ROWS))


@case()
def sharded_by_the_launch():
    """One process on a CPU is not sharded after all, so only the option can be seen."""
    with unittest.mock.patch.dict(os.environ, ACCELERATE_USE_FSDP="true"):
        return {"loss": 0, "kept": [], "precision": Accelerator().mixed_precision}


cases.run_all(between=lambda: AcceleratorState._reset_state(True))
