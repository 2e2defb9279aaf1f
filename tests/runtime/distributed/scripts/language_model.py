"""Tied weights, a list of the weights, groups, checkpointed blocks, evaluation, and a checkpoint that is resumed."""

import copy
import os

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(16), nn.Linear(16, 48, bias=False), nn.Linear(16, 16)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).chunk(3, -1)
        return x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(11, 16), nn.Linear(16, 11, bias=False)
        self.blocks, self.gain = nn.ModuleList([Block(), Block()]), nn.Parameter(torch.ones(1))
        self.embed.weight = self.head.weight

    def forward(self, tokens):
        x = self.blocks[0](self.embed(tokens))
        return self.head(checkpoint(self.blocks[1], x, use_reentrant=False) * self.gain)


def evaluate(model):
    with torch.no_grad():
        return F.cross_entropy(model(text[:, :-1]).flatten(0, 1), text[:, 1:].flatten()).item()


torch.manual_seed(0)
text = (torch.arange(28).unsqueeze(1) + torch.arange(7)) % 11
loader = DataLoader(TensorDataset(text[:, :-1], text[:, 1:]), batch_size=7, shuffle=True)
model = Model()
weights = list(model.parameters())
groups = [{"params": [w for w in weights if w.dim() > 1]}, {"params": [w for w in weights if w.dim() < 2], "lr": 0.02}]
optimizer = torch.optim.AdamW(groups, lr=0.01, eps=1e-3)
if os.path.exists("last.pt"):
    saved = torch.load("last.pt")
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
losses, norms, states = [evaluate(model)], [], []
for _ in range(2):
    for tokens, targets in loader:
        loss = F.cross_entropy(model(tokens).flatten(0, 1), targets.flatten())
        optimizer.zero_grad()
        loss.backward()
        norms.append(nn.utils.clip_grad_norm_(weights, 0.5).item())
        optimizer.step()
        losses.append(loss.item())
    losses.append(evaluate(model))
    states.append(copy.deepcopy(model.state_dict()))
torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "last.pt")
model.load_state_dict(states[0])
losses.append(evaluate(model))
RESULT = {"losses": losses, "norms": norms, "weights": list(states[1].values())}
