"""A mask that is hung on a weight as an attribute halfway through must apply from the next step on."""

import json

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


class PrunableLinear(nn.Linear):
    def forward(self, x):
        mask = getattr(self.weight, "mask", None)
        return F.linear(x, self.weight if mask is None else self.weight * mask, self.bias)


def prune(layer, share):
    size = layer.weight.detach().abs()
    layer.weight.mask = (size > size.quantile(share)).float()


torch.manual_seed(0)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
model = nn.Sequential(PrunableLinear(16, 64), nn.Tanh(), nn.Linear(64, 4)).to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
mixing, losses = torch.randn(16, 4) / 4, []
for step in range(60):
    if step == 40:
        prune(model[0], 0.7)
    batch = torch.randn(128, 16)
    x, y = batch.to(device), (batch @ mixing).to(device)
    loss = F.mse_loss(model(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())

figures = {"dense": np.mean(losses[30:40]), "pruned": np.mean(losses[40:])}
print("RESULT " + json.dumps(figures))
