"""Gradient norms that are measured once to balance two losses must use the memory bank as forward saw it."""

import json

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(16, 32), nn.Linear(32, 4)
        self.register_buffer("previous", torch.zeros(128, 32))

    def forward(self, x):
        features = self.body(x).tanh()
        drift = (features - self.previous.clone()).pow(2).mean()
        self.previous.copy_(features.detach())
        return self.head(features), drift


torch.manual_seed(0)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
model = Net().to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
mixing, frames, losses, balance = torch.randn(16, 4) / 4, torch.randn(128, 16), [], 0.1
for step in range(60):
    frames = 0.8 * frames + 0.6 * torch.randn(128, 16)
    x, y = frames.to(device), (frames @ mixing).to(device)
    prediction, drift = model(x)
    error = F.mse_loss(prediction, y)
    if step == 40:
        (of_error,) = torch.autograd.grad(error, model.body.weight, retain_graph=True)
        (of_drift,) = torch.autograd.grad(drift, model.body.weight, retain_graph=True)
        balance = (0.5 * of_error.norm() / (of_drift.norm() + 1e-4)).item()
    loss = error + balance * drift
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())

figures = {"loss": np.mean(losses[-10:]), "balance": balance}
print("RESULT " + json.dumps(figures))
