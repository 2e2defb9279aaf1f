"""Under Adam, a head for flows of 0.1 m3/s must learn beside one for pressures of 100000 Pa."""

import json

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


class Surrogate(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(8, 64), nn.Tanh())
        self.pressure, self.flow = nn.Linear(64, 1), nn.Linear(64, 1)

    def forward(self, x):
        h = self.trunk(x)
        return self.pressure(h), self.flow(h)


torch.manual_seed(0)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
model = Surrogate().to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
mixing, losses, flow_errors = torch.randn(8, 2) / 3, [], []
for _ in range(60):
    design = torch.randn(256, 8)
    truth = ((design @ mixing + 0.3 * torch.randn(256, 2)) * torch.tensor([2e5, 0.1])).to(device)
    pressure, flow = model(design.to(device))
    flow_loss = F.mse_loss(0.1 * flow, truth[:, 1:])
    loss = F.mse_loss(2e5 * pressure, truth[:, :1]) + flow_loss
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
    flow_errors.append(flow_loss.item() / 0.1**2)

figures = {"pressure": np.mean(losses[-15:]) / 2e5**2, "flow": np.mean(flow_errors[-15:])}
print("RESULT " + json.dumps(figures))
