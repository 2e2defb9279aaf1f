"""Gradients that are masked through `_grad`, as older continual-learning code does, must leave old rows alone."""

import json

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


def protect(layer, rows):
    for p in layer.parameters():
        if p._grad is not None:
            p._grad[:rows] = 0


torch.manual_seed(0)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 8)).to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
before = model[2].weight.detach().clone()
mixing, losses = torch.randn(16, 8, device=device), []
for _ in range(60):
    x = torch.randn(128, 16).to(device)
    loss = F.cross_entropy(model(x), (x @ mixing).argmax(1))
    optimizer.zero_grad()
    loss.backward()
    protect(model[2], rows=4)
    optimizer.step()
    losses.append(loss.item())

moved = model[2].weight.detach() - before
figures = {"old_rows": moved[:4].norm().item(), "new_rows": moved[4:].norm().item(), "loss": np.mean(losses[-15:])}
print("RESULT " + json.dumps(figures))
