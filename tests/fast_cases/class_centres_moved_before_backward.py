"""Centres that forward only subtracts may be moved in place before the backward pass, as centre-loss code does."""

import json

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


class NearestCentre(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(16, 48), nn.Tanh(), nn.Linear(48, 8))
        self.register_buffer("centres", torch.randn(6, 8) / 2)

    def forward(self, x):
        z = self.encoder(x)
        return -(z[:, None] - self.centres[None]).square().sum(2), z

    @torch.no_grad()
    def move_centres(self, z, labels):
        members = F.one_hot(labels, 6).float()
        self.centres.lerp_(members.t() @ z / members.sum(0).clamp(min=1)[:, None], 0.2)


torch.manual_seed(0)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
model = NearestCentre().to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
mixing, losses = torch.randn(16, 6, device=device), []
for _ in range(60):
    x = torch.randn(256, 16).to(device)
    labels = (x @ mixing).argmax(1)
    logits, z = model(x)
    loss = F.cross_entropy(logits, labels)
    model.move_centres(z, labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())

figures = {"first": np.mean(losses[:15]), "last": np.mean(losses[-15:])}
print("RESULT " + json.dumps(figures))
