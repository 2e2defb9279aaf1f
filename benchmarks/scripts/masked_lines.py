"""Trains a small BERT to fill in masked tokens, on padded lines from the source of Python's standard library."""

import argparse
import collections
import os
import re
from pathlib import Path

import torch
import torch.nn.functional as F
from bert_model import BertConfig, BertModel, init_weights, warmup_linear
from torch import nn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=1500)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()

PAD, MASK, UNKNOWN, WORDS, LENGTH = 0, 1, 2, 2051, 32
torch.manual_seed(args.seed)
device = "cuda" if torch.cuda.is_available() else "cpu"

text = "".join(path.read_text("utf-8", "replace") for path in sorted(Path(os.__file__).parent.glob("*.py")))
lines = [words[:LENGTH] for line in text.splitlines() if len(words := re.findall(r"\w+|[^\w\s]", line)) >= 6]
counts = collections.Counter(word for line in lines for word in line)
vocabulary = {word: number + 3 for number, (word, _) in enumerate(counts.most_common(WORDS - 3))}
tokens = torch.tensor([[vocabulary.get(w, UNKNOWN) for w in line] + [PAD] * (LENGTH - len(line)) for line in lines])
is_held_out = torch.arange(len(tokens)) // 200 % 10 == 0
train_tokens, val_tokens = tokens[~is_held_out], tokens[is_held_out]


def with_masks(ids, generator=None):
    is_hidden = (torch.rand(ids.shape, generator=generator) < 0.15) & (ids != PAD)
    return ids.masked_fill(is_hidden, MASK).to(device), ids.masked_fill(~is_hidden, -100).to(device)


class MaskedModel(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.bert, self.head = BertModel(config), nn.Linear(config.hidden_size, config.vocab_size)
        self.apply(init_weights)

    def forward(self, ids):
        return self.head(self.bert(ids, torch.zeros_like(ids), ids != PAD))


model = MaskedModel(BertConfig(vocab_size=WORDS, hidden_size=128, layers=2, heads=2)).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3, betas=(0.9, 0.98))
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, warmup_linear(args.steps))
total = 0.0
for step in range(args.steps):
    ids, labels = with_masks(train_tokens[torch.randint(len(train_tokens), (256,))])
    logits = model(ids)
    loss = F.cross_entropy(logits.view(-1, WORDS), labels.view(-1))
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    scheduler.step()
    total += loss.item()
    if (step + 1) % 50 == 0:
        print(f"step {step + 1} loss {total / 50:.4f}")
        total = 0.0

model.eval()
with torch.no_grad():
    ids, labels = with_masks(val_tokens, torch.Generator().manual_seed(0))
    scores, labels = model(ids)[labels >= 0], labels[labels >= 0]
accuracy = 100 * (scores.argmax(1) == labels).float().mean()
print(f"validation loss {F.cross_entropy(scores, labels):.4f} accuracy {accuracy:.2f}")
