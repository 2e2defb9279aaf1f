"""Blocks whose `__class__` is swapped for a token-merging subclass, as ToMe does, must run the new forward."""

import json

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(16, 48), nn.Linear(48, 16)

    def forward(self, tokens):
        return tokens + self.down(F.gelu(self.up(tokens)))


class MergingBlock(Block):
    def forward(self, tokens):
        merged = (tokens[:, ::2] + tokens[:, 1::2]) / 2
        return tokens + self.down(F.gelu(self.up(merged))).repeat_interleave(2, dim=1)


torch.manual_seed(0)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
model = nn.Sequential(Block(), Block()).to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
mixing, losses = torch.randn(16, 16) / 4, []
for step in range(60):
    if step == 40:
        for block in model:
            block.__class__ = MergingBlock
    tokens = torch.randn(32, 8, 16)
    x, y = tokens.to(device), (tokens + tokens @ mixing).to(device)
    loss = F.mse_loss(model(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())

figures = {"full": np.mean(losses[30:40]), "merged": np.mean(losses[-10:])}
print("RESULT " + json.dumps(figures))
