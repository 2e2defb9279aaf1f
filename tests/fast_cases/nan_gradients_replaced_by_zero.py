"""A gain on an always-empty channel gets a NaN gradient, which the loop zeroes as EDM does, and training goes on."""

import json

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.log_gain = nn.Parameter(torch.zeros(16))
        self.mlp = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4))

    def forward(self, counts):
        return self.mlp((self.log_gain.exp() * counts).sqrt() - 1)


torch.manual_seed(0)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
model = Net().to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
mixing, losses = torch.randn(16, 4) / 2, []
for _ in range(50):
    counts = 0.1 + 3 * torch.rand(128, 16)
    counts[:, 15] = 0  # this detector is switched off
    x, y = counts.to(device), ((counts.sqrt() - 1) @ mixing).to(device)
    loss = F.mse_loss(model(x), y)
    optimizer.zero_grad()
    loss.backward()
    for p in model.parameters():
        torch.nan_to_num(p.grad, nan=0, posinf=1e5, neginf=-1e5, out=p.grad)
    optimizer.step()
    losses.append(loss.item())

figures = {"early": np.mean(losses[:10]), "late": np.mean(losses[-10:])}
print("RESULT " + json.dumps(figures))
