"""Runs under the Trainer, TRL and Accelerate that are long enough for every fast path."""

import os

import datasets
import peft
import tokenizers
import torch
import transformers
import trl
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader

import autohalf
from cases import ADAM, FASTEST, ROWS, TINY, build, case, loss_of

QUIET = {"report_to": "none", "disable_tqdm": True, "output_dir": "out", "save_strategy": "no", "logging_steps": 4}
SAVING = {"save_strategy": "steps", "save_steps": 4, "eval_strategy": "steps"}
OPTIONS = QUIET | {"max_steps": 12, "learning_rate": ADAM["lr"], "adam_epsilon": ADAM["eps"]}


class Model(nn.Module):
    def __init__(self, factor=1.0):
        super().__init__()
        self.net, self.factor = build(), factor

    def forward(self, x, labels):
        logits = self.net(x)
        return {"loss": self.factor * nn.functional.cross_entropy(logits, labels), "logits": logits}


def with_scaler(accelerator):
    """As Accelerate sets fp16 up on a GPU."""
    accelerator.native_amp, accelerator.scaler = True, torch.amp.GradScaler("cpu", 2.0**24)


class Fp16Trainer(transformers.Trainer):
    def create_accelerator_and_postprocess(self):
        super().create_accelerator_and_postprocess()
        with_scaler(self.accelerator)


class Fp16Accelerator(Accelerator):
    def __init__(self, **options):
        super().__init__(mixed_precision="fp16", **options)
        with_scaler(self)


def arguments(folder=None, **options):
    saving = SAVING | {"output_dir": folder} if folder else {}
    return transformers.TrainingArguments(**OPTIONS | saving | options, use_cpu=True)


def trained(trainer, start=None):
    trainer.train(start and f"{start}/checkpoint-4")
    history, folder = trainer.state.log_history, trainer.args.output_dir
    files = sorted(os.listdir(f"{folder}/checkpoint-12")) if trainer.args.save_strategy == "steps" else []
    kept = [[sorted(entry) for entry in history], files, trainer.args.mixed_precision, trainer.state.total_flos]
    logged = [entry[name] for entry in history for name in ("loss", "eval_loss", "grad_norm") if name in entry]
    loss = loss_of(trainer.model.net) if hasattr(trainer.model, "net") else logged[-2]
    return {"loss": loss, "logged": logged, "kept": kept}


@case(resumes=True, **FASTEST)
def trainer(folder, start):
    options = arguments(folder, gradient_accumulation_steps=2, per_device_train_batch_size=4)
    return trained(transformers.Trainer(Model(), options, train_dataset=ROWS, eval_dataset=ROWS), start)


@case(level="O2", dtype="fp16")
def trainer_in_our_fp16():
    return trained(transformers.Trainer(Model(TINY), arguments(), train_dataset=ROWS))


@case(resumes=True, takeover=True, **FASTEST)
def trainer_with_fp16_taken_over(folder, start):
    options = arguments(folder, fp16=True)
    return trained(Fp16Trainer(Model(TINY), options, train_dataset=ROWS, eval_dataset=ROWS), start)


@case(**FASTEST)
def trainer_with_fp16_kept():
    return trained(Fp16Trainer(Model(TINY), arguments(fp16=True), train_dataset=ROWS))


@case(black_list=["Block"])
def trainer_with_a_black_list():
    return trained(transformers.Trainer(Model(), arguments(max_steps=4), train_dataset=ROWS))


@case(**FASTEST)
def trainer_whose_step_is_saved_and_patched_twice():
    class Patched(transformers.Trainer):
        pass

    trainer, calls = Patched(Model(), arguments(), train_dataset=ROWS), []

    def count_as(name):
        saved = trainer.training_step
        Patched.training_step = lambda _, *args: calls.append(name) or saved(*args)

    count_as("inner")
    count_as("outer")
    return trained(trainer) | {"kept": calls}


def save_language_model():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate("?.abcdef")}, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token=".", pad_token="?").save_pretrained("tiny")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=8, bos_token_id=None, eos_token_id=1, pad_token_id=0, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained("tiny")


FOR_TRL = QUIET | {"max_steps": 8, "learning_rate": 0.003, "per_device_train_batch_size": 2, "use_cpu": True}


@case(takeover=True, **FASTEST)
def sft():
    texts = datasets.Dataset.from_dict({"text": ["a b c d", "c d e f"] * 2})
    return trained(trl.SFTTrainer("tiny", trl.SFTConfig(**FOR_TRL), train_dataset=texts))


@case(takeover=True, **FASTEST)
def dpo():
    pairs = datasets.Dataset.from_dict({"prompt": ["a b"] * 4, "chosen": [" c d"] * 4, "rejected": [" e f"] * 4})
    options = trl.DPOConfig(gradient_checkpointing=False, **FOR_TRL)  # it would switch that off and on in every step
    return trained(trl.DPOTrainer("tiny", args=options, train_dataset=pairs))


def lora_model(dtype=torch.float32):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=8, num_key_value_heads=1, use_cache=False, **sizes)
    adapters = peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules="all-linear")
    return peft.get_peft_model(transformers.LlamaForCausalLM(config).to(dtype), adapters)


def as_batch(lengths):
    ids = nn.utils.rnn.pad_sequence([torch.arange(length) % 7 + 1 for length in lengths], batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids.masked_fill(ids == 0, -100)}


def lora_trained(model, **options):
    options = arguments(per_device_train_batch_size=2, remove_unused_columns=False, adam_epsilon=1e-2, **options)
    return trained(transformers.Trainer(model, options, as_batch, [16, *range(3, 15)]))


@case(pad_lengths=True, compile="blocks", **FASTEST)
def lora_on_bf16_weights_with_checkpointing():
    options = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}}
    return lora_trained(lora_model(torch.bfloat16), max_steps=16, **options)


@case(pad_lengths=True, checkpointing=False, **FASTEST)
def lora_with_checkpointing_switched_off():
    return lora_trained(lora_model(), gradient_checkpointing=True)


@case(whole_step=True, level="O2", graphs=True)
def a_step_that_is_given_a_batch_encoding():
    @autohalf.whole_step
    def compute_loss(model, batch):
        with autohalf.autocast():
            return model(**batch).loss / batch.attention_mask.float().mean()

    optimizer = torch.optim.SGD((model := lora_model()).parameters(), lr=0.1)
    for step in range(8):
        optimizer.zero_grad()
        autohalf.backward(loss := compute_loss(model, transformers.BatchEncoding(as_batch([8, 2 + step % 5]))))
        optimizer.step()
    return {"loss": loss.item(), "kept": []}


def accelerated(accelerator, folder=None, start=None, factor=1.0, call=lambda net, x: net(x)):
    net = build()
    optimizer = torch.optim.AdamW(net.parameters(), **ADAM)
    net, optimizer, loader = accelerator.prepare(net, optimizer, DataLoader(ROWS, batch_size=4))
    if start:
        accelerator.load_state(start)
    for epoch in range(bool(start), 3):
        for batch in loader:
            with accelerator.accumulate(net):
                accelerator.backward(factor * nn.functional.cross_entropy(call(net, batch["x"]), batch["labels"]))
                if accelerator.sync_gradients:
                    norm = accelerator.clip_grad_norm_(net.parameters(), 0.5 * factor)
                optimizer.step()
                optimizer.zero_grad()
        if folder and epoch == 0:
            accelerator.save_state(folder)
    kept = [accelerator.mixed_precision, sorted(os.listdir(start or folder or "tiny"))]
    return {"loss": loss_of(net), "logged": [norm.item()], "kept": kept}


@case(resumes=True, compile="blocks", **FASTEST)
def accelerate(folder, start):
    return accelerated(Accelerator(gradient_accumulation_steps=2), folder, start)


@case(level="O2", dtype="fp16", graphs=True)
def accelerate_in_our_fp16():
    return accelerated(Accelerator(gradient_accumulation_steps=2), factor=TINY)


@case(resumes=True, takeover=True, level="O2", dtype="fp16", graphs=True)
def accelerate_with_fp16_taken_over(folder, start):
    return accelerated(Fp16Accelerator(gradient_accumulation_steps=2), folder, start, TINY)


@case(**FASTEST)
def accelerate_with_bf16_kept():
    return accelerated(Accelerator(gradient_accumulation_steps=2, mixed_precision="bf16"))


@case()
def accelerate_with_a_model_that_is_never_called():
    return accelerated(Accelerator(gradient_accumulation_steps=2), call=lambda net, x: net.forward(x))


save_language_model()
