"""A kernel regressor that hides the diagonal when its support set is its query set must keep telling the two apart."""

import json

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


class KernelRegressor(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(4, 16)

    def forward(self, query, support, values):
        scores = 8 * F.normalize(self.embed(query), dim=-1) @ F.normalize(self.embed(support), dim=-1).T
        if query is support:
            scores = scores.masked_fill(torch.eye(len(query), dtype=torch.bool, device=query.device), -1e4)
        return scores.softmax(-1) @ values


def sample():
    x = torch.randn(64, 4)
    return x.to(device), (x[:, :2] + 0.7 * torch.randn(64, 2)).to(device)


torch.manual_seed(0)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
model = KernelRegressor().to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
losses = []
for step in range(64):
    x, y = sample()
    support, values = sample() if step < 40 else (x, y)
    loss = F.mse_loss(model(x, support, values), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())

figures = {"held_out_support": np.mean(losses[20:40]), "leave_one_out": np.mean(losses[40:])}
print("RESULT " + json.dumps(figures))
