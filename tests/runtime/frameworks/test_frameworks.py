"""Converting and tuning a framework's script. test_users_objects.py runs the cases of the runtime."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from autohalf.recipe import Recipe
from helpers import convert, declined, figures, run, user_environment, write

DATA = """
import json, sys, torch
from torch import nn
from torch.utils.data import DataLoader
torch.manual_seed(0)
rows = [{"x": x, "labels": x[:4].argmax()} for x in torch.randn(640, 16)]
def build(): return nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 4))
def report(net, **more):
    x = torch.stack([row["x"] for row in rows]).to(next(net.parameters()).device)
    print("RESULT", json.dumps({"loss": nn.functional.cross_entropy(net(x), x[:, :4].argmax(1)).item(), **more}))
"""
LIGHTNING = """
import argparse, lightning as L
class Task(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = build()
    def training_step(self, batch):
        return nn.functional.cross_entropy(self.net(batch["x"]), batch["labels"])
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.01)
parser = argparse.ArgumentParser()
parser.add_argument("--precision", default="32-true")
trainer = L.Trainer(max_epochs=1, accumulate_grad_batches=2, gradient_clip_val=1.0, logger=False, **vars(parser.parse_args()))
trainer.fit(task := Task(), DataLoader(rows, batch_size=8, shuffle=True))
report(task.net)
"""
TRAINER = """
import transformers
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = build()
    def forward(self, x, labels):
        return {"loss": nn.functional.cross_entropy(self.net(x), labels)}
class Own(transformers.Trainer):
    pass
usual = "--output_dir out --learning_rate 0.01 --num_train_epochs 1 --optim adamw_torch --report_to none".split()
(options,) = transformers.HfArgumentParser(transformers.TrainingArguments).parse_args_into_dataclasses(usual + sys.argv[1:])
trainer = Own(model := Model(), options, train_dataset=rows)
trainer.train()
report(model.net, fused=options.optim.endswith("fused"), workers=options.dataloader_num_workers)
"""
ACCELERATE = """
from accelerate import Accelerator
accelerator = Accelerator(gradient_accumulation_steps=2)
net = build()
optimizer = torch.optim.AdamW(net.parameters(), 0.01)
net, optimizer, loader = accelerator.prepare(net, optimizer, DataLoader(rows, batch_size=8, shuffle=True))
for batch in loader:
    with accelerator.accumulate(net):
        accelerator.backward(nn.functional.cross_entropy(net(batch["x"]), batch["labels"]))
        optimizer.step(); optimizer.zero_grad()
report(accelerator.unwrap_model(net), workers=loader.num_workers)
"""
SCRIPTS = {"lightning": LIGHTNING, "transformers": TRAINER, "accelerate": ACCELERATE}


@pytest.mark.parametrize("package", SCRIPTS)
def test_every_level_and_fast_path_is_kept_and_can_be_taken_back(package, project):
    write({"train.py": DATA + SCRIPTS[package]})
    settings = {"level": "O3", "dtype": "bf16", "graphs": True, "compile": "blocks", "black_list": ("gelu",)}
    conversion = convert(whole_step=True, **settings)
    assert conversion.recipe == Recipe(**settings) and "whole_step is left out" in declined(conversion)
    assert not convert(**settings).changes
    convert(rules=())
    assert Path("train.py").read_text() == (DATA + SCRIPTS[package]).lstrip("\n")


def test_code_that_stock_autocast_breaks_gets_the_level_unless_it_is_sharded(project):
    reads_result = 'batch["labels"]) + self.net(batch["x"]).detach().numpy().sum()'
    write({"train.py": (DATA + LIGHTNING).replace('batch["labels"])', reads_result)})
    assert "NumPy cannot take bf16" in declined(convert(plain=True, dtype="bf16"))
    assert convert(dtype="bf16").recipe.level == "O1"
    assert "autohalf.framework(L.Trainer, stock_autocast=False)" in Path("train.py").read_text()


@pytest.mark.parametrize("pins", [True, False])
def test_accelerate_copies_pinned_batches_without_waiting(pins, project):
    pytest.importorskip("accelerate")
    script = ACCELERATE.replace("shuffle=True", f"shuffle=True, pin_memory={pins}")
    write({"train.py": f"{DATA}{script}assert (loader._non_blocking, accelerator.non_blocking) == ({pins}, False)"})
    assert convert(overlap=True).recipe.overlap and run().report["events"]


def test_plain_options_are_literal(project):
    write({"train.py": DATA + ACCELERATE})
    convert(plain=True, dtype="bf16")
    assert "autohalf" not in Path("train.py").read_text() and run().products[torch.bfloat16] > 100
    write({"train.py": DATA + LIGHTNING})
    assert "comes from parsed arguments" in declined(convert(plain=True, dtype="bf16"))


FROM_LITERALS = TRAINER.replace(
    "Own(model := Model(), options", "Own(model := Model(), transformers.TrainingArguments()"
)


@pytest.mark.parametrize(
    ("script", "wanted"),
    [
        (ACCELERATE, 'net.compile(mode="reduce-overhead")\nfor batch in loader'),
        (LIGHTNING, 'fit(torch.compile(task := Task(), mode="reduce-overhead"), '),
        (TRAINER, '    trainer.model.compile(mode="reduce-overhead")\ntrainer.train()'),
        (FROM_LITERALS, 'bf16=True, torch_compile=True, torch_compile_mode="reduce-overhead"'),
    ],
    ids=["accelerate", "lightning", "parsed arguments", "literal arguments"],
)
def test_plain_writes_the_stock_recipe(script, wanted, project):
    write({"train.py": DATA + script})
    stock = {"plain": True, "dtype": "bf16", "compile": "whole", "graphs": True}
    assert convert(**stock).recipe.graphs and wanted in Path("train.py").read_text()
    assert not convert(**stock).changes


SPAWNING = """
import json, multiprocessing, torch
from torch.utils.data import DataLoader
def importable(rows): return sum(rows)
if __name__ == "__main__":
    from accelerate import Accelerator
    multiprocessing.set_start_method("spawn")
    accelerator, found = Accelerator(), []
    for collate in (lambda rows: sum(rows), importable):
        loader = accelerator.prepare(DataLoader(range(4), batch_size=2, collate_fn=collate))
        found.append([loader.num_workers, list(loader)])
    print("RESULT", json.dumps(found))
"""


def test_workers_that_are_spawned_get_no_lambda(project):
    write({"train.py": SPAWNING})
    convert(level="O0", workers=1)
    outcome = subprocess.run([sys.executable, "train.py"], capture_output=True, text=True, env=user_environment())
    assert figures(outcome) == [[0, [1, 5]], [1, [1, 5]]] and "lambda" in outcome.stderr


@pytest.mark.slow
def test_a_framework_is_tuned_through_its_own_batch_options(tune):
    pytest.importorskip("accelerate")
    write({"train.py": DATA + ACCELERATE})
    done = tune("--trials", "3", "--dtype", "bf16", "--run-steps", "1")
    assert [trial["status"] in ("ok", "pruned") for trial in done.trials] == [True] * 4, done.stderr
    assert "bf16 gradient_accumulation_steps=1 batch_size=16" in " ".join(trial["summary"] for trial in done.trials)
