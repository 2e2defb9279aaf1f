"""A filter that lru_cache shares among layers, and that the loop clears after each update, must train."""

import functools
import json

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


@functools.lru_cache(maxsize=4)
def implicit_filter(generator, length):
    positions = torch.linspace(-1, 1, length, device=device)[:, None]
    return generator(positions).t()[:, None] / length**0.5


class ContinuousConvNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 8))
        self.mixers = nn.ModuleList([nn.Conv1d(8, 8, 1), nn.Conv1d(8, 8, 1)])

    def forward(self, x):
        for mixer in self.mixers:
            x = x + mixer(F.conv1d(x, implicit_filter(self.generator, 9), padding=4, groups=8))
        return x


torch.manual_seed(0)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
model = ContinuousConvNet().to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
losses = []
for _ in range(50):
    noisy = torch.randn(32, 8, 32).to(device)
    loss = F.mse_loss(model(noisy), F.avg_pool1d(noisy, 5, 1, 2))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
    implicit_filter.cache_clear()

figures = {"first": np.mean(losses[:10]), "last": np.mean(losses[-15:])}
print("RESULT " + json.dumps(figures))
