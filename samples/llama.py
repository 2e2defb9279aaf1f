"""Pre-trains a Llama-style model on the source code of Python's standard library, in mixed precision of its own."""

import argparse
import collections
import math
import os
import re
import time
from contextlib import nullcontext
from pathlib import Path

import torch
from llama_model import Llama, LlamaConfig

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--small", action="store_true", help="a tiny model, vocabulary and context, for a CPU")
parser.add_argument("--batch-size", type=int, default=8)
parser.add_argument("--grad-accum", type=int, default=2)
parser.add_argument("--steps", type=int, default=1000)
parser.add_argument("--warmup", type=int, default=100)
parser.add_argument("--lr", type=float, default=6e-4)
parser.add_argument("--dtype", choices=("float32", "bfloat16", "float16"), default="bfloat16")
parser.add_argument("--compile", action="store_true", help="use torch.compile")
parser.add_argument("--compile-mode", default="default")
parser.add_argument("--log-every", type=int, default=10)
parser.add_argument("--eval-every", type=int, default=250)
parser.add_argument("--seed", type=int, default=1337)
parser.add_argument("--checkpoint", help="a file to resume from if it exists, and to write after each evaluation")
parser.add_argument("--save", help="where to write the trained weights")
args = parser.parse_args()

config = LlamaConfig()
if args.small:
    config = LlamaConfig(vocab_size=1000, dim=64, n_layers=2, n_heads=4, n_kv_heads=2, hidden_dim=128, max_seq_len=64)

torch.manual_seed(args.seed)
torch.set_float32_matmul_precision("high")
device = "cuda" if torch.cuda.is_available() else "cpu"
dtype = getattr(torch, args.dtype)
ctx = nullcontext() if dtype == torch.float32 else torch.amp.autocast(device_type=device, dtype=dtype)
scaler = torch.amp.GradScaler(device, enabled=dtype == torch.float16)

text = "".join(path.read_text("utf-8", "replace") for path in sorted(Path(os.__file__).parent.glob("*.py")))
pieces = re.findall(r" ?\w+| ?[^\w\s]+|\s+", text)
common = collections.Counter(pieces).most_common(config.vocab_size - 1)
vocabulary = {piece: i + 1 for i, (piece, _) in enumerate(common)}
tokens = torch.tensor([vocabulary.get(piece, 0) for piece in pieces])
splits = {"train": tokens[: len(tokens) * 9 // 10], "val": tokens[len(tokens) * 9 // 10 :]}


def get_batch(split):
    data, T = splits[split], config.max_seq_len
    starts = torch.randint(len(data) - T - 1, (args.batch_size,))
    x = torch.stack([data[i : i + T] for i in starts])
    y = torch.stack([data[i + 1 : i + T + 1] for i in starts])
    if device == "cuda":
        return x.pin_memory().to(device, non_blocking=True), y.pin_memory().to(device, non_blocking=True)
    return x, y


def get_lr(step):
    if step < args.warmup:
        return args.lr * (step + 1) / args.warmup
    progress = (step - args.warmup) / max(1, args.steps - args.warmup)
    return args.lr * (0.1 + 0.45 * (1 + math.cos(math.pi * progress)))


@torch.no_grad()
def evaluate(batches=10):
    model.eval()
    losses = torch.zeros(batches)
    for k in range(batches):
        x, y = get_batch("val")
        with ctx:
            _, loss = model(x, y)
        losses[k] = loss.item()
    model.train()
    return losses.mean().item()


model = raw_model = Llama(config).to(device)
optimizer = model.configure_optimizer(args.lr, 0.1, device)

first_step = 0
if args.checkpoint and os.path.exists(args.checkpoint):
    checkpoint = torch.load(args.checkpoint, map_location=device)
    model.load_state_dict(checkpoint["model"])
    optimizer.load_state_dict(checkpoint["optimizer"])
    scaler.load_state_dict(checkpoint["scaler"])
    first_step = checkpoint["step"]

if args.compile:
    model = torch.compile(model, mode=args.compile_mode)

started = time.time()
for step in range(first_step, args.steps):
    for group in optimizer.param_groups:
        group["lr"] = get_lr(step)
    loss_accum = 0.0
    for micro_step in range(args.grad_accum):
        x, y = get_batch("train")
        with ctx:
            logits, loss = model(x, y)
            loss = loss / args.grad_accum
        loss_accum += loss.detach()
        scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad(set_to_none=True)

    if (step + 1) % args.log_every == 0:
        step_ms = 1000 * (time.time() - started) / args.log_every
        print(f"step {step + 1} loss {loss_accum.item():.4f} norm {norm:.3f} {step_ms:.2f} ms/step")
        started = time.time()
    if (step + 1) % args.eval_every == 0 or step + 1 == args.steps:
        print(f"validation loss {evaluate():.4f}")
        if args.checkpoint:
            state = {"model": raw_model, "optimizer": optimizer, "scaler": scaler}
            torch.save({name: part.state_dict() for name, part in state.items()} | {"step": step + 1}, args.checkpoint)

if args.save:
    torch.save(raw_model.state_dict(), args.save)
