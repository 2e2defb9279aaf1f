"""A router returns its balancing bias with its loads, and the loop's in-place update must reach that buffer."""

import json

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(16, 4), nn.Linear(16, 4 * 3)
        self.register_buffer("balance", torch.tensor([2.0, 0.5, -0.5, -2.0]))

    def forward(self, x):
        gates = (self.router(x) + self.balance).softmax(1)
        mixed = (gates[..., None] * self.experts(x).view(-1, 4, 3)).sum(1)
        return mixed, {"load": gates.detach().mean(0), "bias": self.balance}


torch.manual_seed(0)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
model = Mixture().to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
mixing, losses, peaks = torch.randn(16, 3, device=device) / 4, [], []
for _ in range(60):
    x = torch.randn(256, 16).to(device)
    prediction, routing = model(x)
    loss = F.mse_loss(prediction, x @ mixing)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
    routing["bias"].add_(0.25 - routing["load"], alpha=0.15)
    peaks.append(routing["load"].max().item())

figures = {"peak_load": np.mean(peaks[-15:]), "bias": model.balance.norm().item(), "loss": np.mean(losses[-15:])}
print("RESULT " + json.dumps(figures))
