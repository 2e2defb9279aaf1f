"""A head whose bias starts at the mean target of 1013 hPa must still resolve differences of one hPa."""

import json

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
weather = torch.randn(4096, 12)
pressure = 1013.25 + weather @ torch.randn(12, 1) / 2 + 0.5 * torch.randn(4096, 1)
weather, pressure = weather.to(device), pressure.to(device)
model = nn.Sequential(nn.Linear(12, 64), nn.Tanh(), nn.Linear(64, 1)).to(device)
nn.init.constant_(model[2].bias, pressure.mean().item())
optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
losses = []
for _ in range(4):
    for rows in torch.randperm(4096).to(device).split(256):
        x, y = weather[rows], pressure[rows]
        loss = F.mse_loss(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())

figures = {"first_epoch": np.mean(losses[:16]), "last_epoch": np.mean(losses[-16:])}
print("RESULT " + json.dumps(figures))
