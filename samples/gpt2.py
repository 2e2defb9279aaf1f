"""Trains GPT-2 on the source code of Python's standard library."""

import argparse
import collections
import math
import os
import re
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from gpt2_model import GPT2

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--small", action="store_true", help="a tiny model, vocabulary and context, for a CPU")
parser.add_argument("--batch-size", type=int, default=4)
parser.add_argument("--context", type=int, default=1024)
parser.add_argument("--layers", type=int, default=12)
parser.add_argument("--width", type=int, default=768)
parser.add_argument("--vocab-size", type=int, default=50257)
parser.add_argument("--steps", type=int, default=1000)
parser.add_argument("--lr", type=float, default=3e-4)
parser.add_argument("--seed", type=int, default=1337)
parser.add_argument("--save", help="where to write the trained weights")
args = parser.parse_args()
if args.small:
    args.context, args.layers, args.width, args.vocab_size = 64, 2, 64, 1001

torch.manual_seed(args.seed)
device = "cuda" if torch.cuda.is_available() else "cpu"

text = "".join(path.read_text("utf-8", "replace") for path in sorted(Path(os.__file__).parent.glob("*.py")))
pieces = re.findall(r" ?\w+| ?[^\w\s]+|\s+", text)
vocabulary = {piece: i + 1 for i, (piece, _) in enumerate(collections.Counter(pieces).most_common(args.vocab_size - 1))}
tokens = torch.tensor([vocabulary.get(piece, 0) for piece in pieces])
train_tokens, val_tokens = tokens[: len(tokens) * 9 // 10], tokens[len(tokens) * 9 // 10 :]


def get_batch(data):
    starts = torch.randint(len(data) - args.context - 1, (args.batch_size,))
    x = torch.stack([data[i : i + args.context] for i in starts])
    y = torch.stack([data[i + 1 : i + args.context + 1] for i in starts])
    return x.to(device), y.to(device)


@torch.no_grad()
def validation_loss(batches=10):
    model.eval()
    total = 0.0
    for _ in range(batches):
        x, y = get_batch(val_tokens)
        total += F.cross_entropy(model(x).flatten(0, 1), y.flatten()).item()
    model.train()
    return total / batches


def learning_rate(step, warmup=100):
    if step < warmup:
        return args.lr * (step + 1) / warmup
    return args.lr * (0.55 + 0.45 * math.cos(math.pi * (step - warmup) / (args.steps - warmup)))


model = GPT2(args.vocab_size, args.context, args.layers, args.width, heads=args.width // 64).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr, betas=(0.9, 0.95), weight_decay=0.1)

running_loss, started = 0.0, time.time()
for step in range(args.steps):
    for group in optimizer.param_groups:
        group["lr"] = learning_rate(step)
    x, y = get_batch(train_tokens)
    logits = model(x)
    loss = F.cross_entropy(logits.view(-1, logits.size(-1)), y.view(-1))
    optimizer.zero_grad()
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    running_loss += loss.item()
    if (step + 1) % 20 == 0:
        print(f"step {step + 1} loss {running_loss / 20:.4f} {50 * (time.time() - started):.2f} ms/step")
        running_loss, started = 0.0, time.time()

print(f"validation loss {validation_loss():.4f}")
if args.save:
    torch.save(model.state_dict(), args.save)
