"""One batch with a sentinel reading of 999999 must wash out of BatchNorm's running statistics."""

import json

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
model = nn.Sequential(nn.Linear(16, 32), nn.BatchNorm1d(32, momentum=0.5), nn.Tanh(), nn.Linear(32, 4)).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
readings = torch.randn(70, 128, 16)
targets = readings @ torch.randn(16, 4) / 4 + 0.5 * torch.randn(70, 128, 4)
readings[12, 5, 3] = 999999.0  # the logger's code for a dropped packet
losses = []
for step in range(64):
    x, y = readings[step].to(device), targets[step].to(device)
    loss = F.smooth_l1_loss(model(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())

model.eval()
with torch.no_grad():
    held_out = F.smooth_l1_loss(model(readings[64:].flatten(0, 1).to(device)), targets[64:].flatten(0, 1).to(device))

figures = {"loss": np.mean(losses[-10:]), "held_out": held_out.item()}
print("RESULT " + json.dumps(figures))
