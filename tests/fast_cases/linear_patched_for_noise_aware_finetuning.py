"""Patching nn.Linear.forward to model an analogue chip's saturation must take effect in the second stage."""

import json

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


def simulate_hardware(limit):
    plain = nn.Linear.forward

    def forward(self, x):
        return plain(self, x).clamp(-limit, limit)

    nn.Linear.forward = forward
    return plain


torch.manual_seed(0)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
model = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 4)).to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
mixing, losses = torch.randn(16, 4) / 4, []
for step in range(60):
    if step == 40:
        ideal_forward = simulate_hardware(0.4)
    batch = torch.randn(128, 16)
    x, y = batch.to(device), (batch @ mixing).to(device)
    loss = F.mse_loss(model(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
nn.Linear.forward = ideal_forward

figures = {"ideal": np.mean(losses[30:40]), "on_chip": np.mean(losses[-10:])}
print("RESULT " + json.dumps(figures))
