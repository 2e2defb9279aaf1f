"""Projected task gradients that are assigned by hand must keep training after Adam hands over to SGD."""

import json

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
model = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 4)).to(device)
params = list(model.parameters())
optimizer = torch.optim.Adam(params, lr=3e-4)
mixing, losses = torch.randn(16, 4) / 4, []
for step in range(70):
    if step == 36:
        optimizer = torch.optim.SGD(params, lr=0.02, momentum=0.5)
    batch = torch.randn(128, 16)
    x, y = batch.to(device), (batch @ mixing).to(device)
    flat, total = [], 0.0
    for columns in (slice(0, 2), slice(2, 4)):
        loss = F.mse_loss(model(x)[:, columns], y[:, columns])
        flat.append(torch.cat([g.reshape(-1) for g in torch.autograd.grad(loss, params)]))
        total += loss.item()
    a, b = flat
    conflict = a.dot(b).clamp(max=0)
    merged = a - conflict / b.dot(b) * b + b - conflict / a.dot(a) * a
    for p, g in zip(params, merged.split([p.numel() for p in params]), strict=True):
        p.grad = g.view_as(p).clone()
    optimizer.step()
    losses.append(total)

figures = {"with_adam": np.mean(losses[26:36]), "with_sgd": np.mean(losses[-10:])}
print("RESULT " + json.dumps(figures))
