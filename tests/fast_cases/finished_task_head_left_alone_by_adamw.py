"""A head whose output is computed but left out of the loss has no gradient, so AdamW must not decay it."""

import json

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


class MultiHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(16, 32), nn.Tanh())
        self.heads = nn.ModuleList(nn.Linear(32, 4) for _ in range(2))

    def forward(self, x):
        features = self.trunk(x)
        return [head(features) for head in self.heads]


torch.manual_seed(0)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
model = MultiHead().to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3, weight_decay=1.0)
maps, losses, norms = torch.randn(2, 16, 4) / 4, [], []
for task in range(2):
    for _ in range(40):
        batch = torch.randn(128, 16)
        x, y = batch.to(device), (batch @ maps[task] + 0.3 * torch.randn(128, 4)).to(device)
        outputs = model(x)
        if task == 0:
            loss = F.mse_loss(outputs[0], y)
        else:
            loss = F.smooth_l1_loss(outputs[1], y)
            loss = loss + 1e-4 * model.heads[1].weight.abs().sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    norms.append(model.heads[1 - task].weight.norm().item())

figures = {"loss": np.mean(losses[-10:]), "waiting_head": norms[0], "finished_head": norms[1]}
print("RESULT " + json.dumps(figures))
