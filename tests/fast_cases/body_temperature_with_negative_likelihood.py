"""Temperatures near 37 C must be resolved to a twentieth of a degree under a likelihood loss below zero."""

import json

import torch
from torch import nn

torch.manual_seed(5)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
model = nn.Sequential(nn.Linear(6, 32), nn.Tanh(), nn.Linear(32, 2)).to(device)
with torch.no_grad():
    model[2].weight.mul_(0.1)
    model[2].bias.copy_(torch.tensor([37.0, -2.0]))
optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
errors, spreads = [], []
for _ in range(80):
    x = torch.randn(256, 6).to(device)
    y = 37 + 0.1 * x[:, 0] - 0.06 * x[:, 1] + 0.05 * torch.randn(256).to(device)
    mean, log_sigma = model(x).unbind(1)
    loss = (log_sigma + 0.5 * ((y - mean) / log_sigma.exp()) ** 2).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    errors.append((y - mean).abs().mean().item())
    spreads.append(log_sigma.exp().mean().item())
print("RESULT " + json.dumps({"late_error": sum(errors[-20:]) / 20, "late_sigma": sum(spreads[-20:]) / 20}))
