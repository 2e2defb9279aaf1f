"""Layers that renormalise `weight.data` in every forward, as EEGNet's do, must compute with the constrained weights."""

import json

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


class LinearWithConstraint(nn.Linear):
    def __init__(self, *args, max_norm):
        super().__init__(*args)
        self.max_norm = max_norm

    def forward(self, x):
        self.weight.data = torch.renorm(self.weight.data, p=2, dim=0, maxnorm=self.max_norm)
        return super().forward(x)


torch.manual_seed(0)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
model = nn.Sequential(
    LinearWithConstraint(16, 48, max_norm=0.7), nn.ELU(), LinearWithConstraint(48, 4, max_norm=0.25)
).to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
mixing, losses = torch.randn(16, 4, device=device), []
for _ in range(70):
    x = torch.randn(128, 16).to(device)
    loss = F.cross_entropy(model(x), (x @ mixing).argmax(1))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())

figures = {"row_norm": model[2].weight.norm(dim=1).mean().item(), "loss": np.mean(losses[-20:])}
print("RESULT " + json.dumps(figures))
