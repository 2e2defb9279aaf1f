"""A model that adds the targets' mean back in eval mode, as SchNetPack's do, must keep its validation error."""

import json

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


class EnergyModel(nn.Module):
    def __init__(self, energies):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(12, 64), nn.SiLU(), nn.Linear(64, 1))
        self.register_buffer("mean", energies.mean())
        self.register_buffer("std", energies.std())

    def forward(self, x):
        standardised = self.net(x).squeeze(1)
        return standardised if self.training else standardised * self.std + self.mean


torch.manual_seed(0)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
descriptors = torch.randn(4096, 12)
energies = -4210.0 + descriptors @ torch.randn(12) / 3 + 0.3 * torch.randn(4096)
descriptors, energies = descriptors.to(device), energies.to(device)
model = EnergyModel(energies).to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=4e-3)
losses = []
for _ in range(60):
    rows = torch.randint(3072, (128,)).to(device)
    loss = F.mse_loss(model(descriptors[rows]), (energies[rows] - model.mean) / model.std)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())

model.eval()
with torch.no_grad():
    error = (model(descriptors[3072:]) - energies[3072:]).abs().mean().item()
figures = {"train": np.mean(losses[-15:]), "validation_mae": error}
print("RESULT " + json.dumps(figures))
