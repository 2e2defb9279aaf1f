"""Forces taken with `autograd.grad(energy, x, ones, True, True)` must be differentiable a second time."""

import json

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


def forces_of(energy, positions):
    return -torch.autograd.grad(energy, positions, torch.ones_like(energy), True, True)[0]


torch.manual_seed(0)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
model = nn.Sequential(nn.Linear(6, 64), nn.SiLU(), nn.Linear(64, 64), nn.SiLU(), nn.Linear(64, 1)).to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
stiffness, losses = torch.linspace(0.5, 1.5, 6, device=device), []
for _ in range(50):
    positions = torch.randn(128, 6).to(device).requires_grad_()
    reference = -stiffness * positions.detach()
    energy = model(positions)
    if energy.isnan().any():
        break
    loss = F.mse_loss(forces_of(energy, positions), reference)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())

figures = {"first": np.mean(losses[:10]), "last": np.mean(losses[-15:])}
print("RESULT " + json.dumps(figures))
