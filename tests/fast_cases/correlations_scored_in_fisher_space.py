"""Correlations near one that come out of a tanh must stay apart when the loss takes their atanh."""

import json

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


def fisher_z(r):
    return torch.atanh(r.clamp(-1 + 1e-6, 1 - 1e-6))


torch.manual_seed(0)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
model = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 1), nn.Tanh()).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
direction, losses = torch.randn(8, 1) / 5, []
for _ in range(80):
    features = torch.randn(256, 8)
    reliability = torch.tanh(3.2 + features @ direction + 0.3 * torch.randn(256, 1))
    x, y = features.to(device), reliability.to(device)
    predicted = model(x)
    loss = F.mse_loss(fisher_z(predicted), fisher_z(y))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())

figures = {"loss": np.mean(losses[-20:]), "mean_z": fisher_z(predicted).mean().item()}
print("RESULT " + json.dumps(figures))
