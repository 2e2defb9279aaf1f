"""A hypernetwork may return the generated network as a closure, which the loop then calls on its own inputs."""

import json

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


class HyperNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(2, 32), nn.Tanh())
        self.first, self.second = nn.Linear(32, 16 * 4), nn.Linear(32, 16)

    def forward(self, task):
        h = self.body(task)
        first, second = self.first(h).view(-1, 4, 16), self.second(h).view(-1, 16, 1)

        def network(points):
            return torch.bmm(torch.tanh(torch.bmm(points, first)), second).squeeze(2)

        return network


torch.manual_seed(0)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
model = HyperNetwork().to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
losses = []
for _ in range(50):
    task, points = torch.randn(32, 2).to(device), torch.randn(32, 24, 4).to(device)
    values = task[:, :1] * points[..., 0] + task[:, 1:] * points[..., 1]
    network = model(task)
    loss = F.mse_loss(network(points), values)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())

figures = {"first": np.mean(losses[:15]), "last": np.mean(losses[-15:])}
print("RESULT " + json.dumps(figures))
