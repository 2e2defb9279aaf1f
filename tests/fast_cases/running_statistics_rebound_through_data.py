"""Input statistics that forward updates with `buffer.data = ...` must count each batch once."""

import json

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


class RunningCentre(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x):
        if self.training:
            self.mean.data = 0.99 * self.mean.data + 0.01 * x.mean(0)
            self.seen.data = self.seen.data + len(x)
        return x - self.mean


torch.manual_seed(0)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
model = nn.Sequential(RunningCentre(16), nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4)).to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
mixing, losses = torch.randn(16, 4) / 4, []
for _ in range(40):
    batch = torch.randn(128, 16)
    x, y = batch.to(device), (batch @ mixing).to(device)
    loss = F.mse_loss(model(x + 1), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())

figures = {"loss": np.mean(losses[-10:]), "mean": model[0].mean.mean().item(), "seen": model[0].seen.item()}
print("RESULT " + json.dumps(figures))
