"""Heads that forward hands to a thread pool must accept the trunk's features and train."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import nn


class Ensemble(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(16, 48), nn.ReLU())
        self.members = nn.ModuleList(nn.Sequential(nn.Linear(48, 24), nn.ReLU(), nn.Linear(24, 4)) for _ in range(3))

    def forward(self, x):
        features = self.trunk(x)
        jobs = [pool.submit(member, features) for member in self.members]
        return torch.stack([job.result() for job in jobs])


torch.manual_seed(0)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
model = Ensemble().to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
mixing, losses = torch.randn(16, 4, device=device) / 4, []
pool = ThreadPoolExecutor(3)
for _ in range(40):
    x = torch.randn(128, 16).to(device)
    loss = (model(x) - x @ mixing).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
pool.shutdown()

figures = {"first": np.mean(losses[:10]), "last": np.mean(losses[-15:])}
print("RESULT " + json.dumps(figures))
