"""A network that keeps its membrane potential on itself is called once a time step, with one backward for all."""

import json

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


class LeakyNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.synapse, self.readout = nn.Linear(16, 48), nn.Linear(48, 5)
        self.reset()

    def reset(self):
        self.potential = torch.zeros(64, 48, device=device)

    def forward(self, x):
        potential = 0.8 * self.potential + self.synapse(x)
        rate = torch.sigmoid(2 * (potential - 0.5))
        self.potential = potential * (1 - rate)
        return self.readout(rate)


torch.manual_seed(0)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
model = LeakyNet().to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=4e-3)
mixing, losses = torch.randn(16, 5, device=device), []
for _ in range(40):
    frames = (torch.randn(64, 16) + 0.3 * torch.randn(5, 64, 16)).to(device)
    model.reset()
    votes = 0
    for frame in frames:
        votes = votes + model(frame)
    loss = F.cross_entropy(votes / 5, (frames.mean(0) @ mixing).argmax(1))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())

figures = {"first": np.mean(losses[:10]), "last": np.mean(losses[-15:])}
print("RESULT " + json.dumps(figures))
