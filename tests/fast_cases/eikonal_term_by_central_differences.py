"""Normals of a distance field that are taken by central differences must keep their length."""

import json

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


def numerical_gradient(field, points, step=1e-3):
    offsets = step * torch.eye(3, device=points.device)
    ahead = field(points[:, None] + offsets).squeeze(-1)
    behind = field(points[:, None] - offsets).squeeze(-1)
    return (ahead - behind) / (2 * step)


torch.manual_seed(0)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
field = nn.Sequential(nn.Linear(3, 64), nn.SiLU(), nn.Linear(64, 64), nn.SiLU(), nn.Linear(64, 1)).to(device)
optimizer = torch.optim.Adam(field.parameters(), lr=2e-3)
losses, eikonals = [], []
for _ in range(60):
    points = (torch.rand(256, 3) * 4 - 2).to(device)
    distance = points.norm(dim=1, keepdim=True) - 0.5
    fit = F.mse_loss(field(points), distance)
    eikonal = (numerical_gradient(field, points).norm(dim=1) - 1).pow(2).mean()
    loss = fit + 0.1 * eikonal
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
    eikonals.append(eikonal.item())

figures = {"loss": np.mean(losses[-20:]), "eikonal": np.mean(eikonals[-20:])}
print("RESULT " + json.dumps(figures))
