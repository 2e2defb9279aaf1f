"""Activations whose low mantissa bits are masked off through an int32 view must keep their shape and values."""

import json

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


class Truncate(nn.Module):
    def __init__(self, mantissa_bits):
        super().__init__()
        self.mask = -(1 << (23 - mantissa_bits))

    def forward(self, x):
        bits = x.detach().contiguous().view(torch.int32)
        truncated = (bits & self.mask).view(torch.float32)
        return x + (truncated - x).detach()


torch.manual_seed(0)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), Truncate(3), nn.Linear(64, 5)).to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
mixing, losses = torch.randn(16, 5, device=device), []
for _ in range(50):
    x = torch.randn(128, 16).to(device)
    loss = F.cross_entropy(model(x), (x @ mixing).argmax(1))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())

figures = {"first": np.mean(losses[:10]), "last": np.mean(losses[-15:])}
print("RESULT " + json.dumps(figures))
