"""The deep copy of the best model, called once on the test set, must resolve sub-sample delays as the model does."""

import copy
import json

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


class DelayModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.delay = nn.Sequential(nn.Linear(6, 32), nn.Tanh(), nn.Linear(32, 1))

    def forward(self, geometry):
        return torch.sin(0.8 * (torch.arange(768, device=geometry.device) + self.delay(geometry)))


def recordings(count):
    geometry = torch.randn(count, 6)
    waves = torch.sin(0.8 * (torch.arange(768) + geometry @ paths)) + 0.2 * torch.randn(count, 768)
    return geometry.to(device), waves.to(device)


torch.manual_seed(0)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
paths = torch.randn(6, 1) / 4
model = DelayModel().to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
losses, best = [], float("inf")
for step in range(60):
    geometry, waves = recordings(64)
    loss = F.mse_loss(model(geometry), waves)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
    if step % 20 == 19 and np.mean(losses[-20:]) < best:
        best, best_model = np.mean(losses[-20:]), copy.deepcopy(model)

geometry, waves = recordings(512)
best_model.eval()
with torch.no_grad():
    figures = {"train": best, "test": F.mse_loss(best_model(geometry), waves).item()}
print("RESULT " + json.dumps(figures))
