"""High random frequencies that are kept as a frozen Parameter must give exact phases."""

import json
import math

import torch
import torch.nn.functional as F
from torch import nn


class Field(nn.Module):
    def __init__(self):
        super().__init__()
        self.frequencies = nn.Parameter(30 * torch.randn(1, 128), requires_grad=False)
        self.head = nn.Linear(256, 1)

    def forward(self, t):
        phases = 2 * math.pi * (t @ self.frequencies)
        return self.head(torch.cat([phases.sin(), phases.cos()], dim=1))


torch.manual_seed(25)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
model = Field().to(device)
tones = torch.tensor([[33.0, 41.0, 47.0]], device=device)
optimizer = torch.optim.Adam(model.head.parameters(), lr=4e-3)
losses = []
for _ in range(90):
    t = torch.rand(512, 1).to(device)
    signal = torch.sin(2 * math.pi * t * tones).sum(1, keepdim=True) + 0.2 * torch.randn(512, 1).to(device)
    loss = F.mse_loss(model(t), signal)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
print("RESULT " + json.dumps({"mean_loss": sum(losses) / 90, "late_loss": sum(losses[-20:]) / 20}))
