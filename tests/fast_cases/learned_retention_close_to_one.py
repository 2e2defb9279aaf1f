"""A learned per-channel retention of 0.999 must still let a state fade over a long horizon."""

import json

import torch
import torch.nn.functional as F
from torch import nn


class Fading(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode = nn.Linear(8, 8)
        self.retention = nn.Parameter(torch.full((8,), 0.999))

    def forward(self, x):
        state, path = self.encode(x), []
        for _ in range(200):
            state = state * self.retention
            path.append(state)
        return torch.stack(path, 1)


torch.manual_seed(4)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
model = Fading().to(device)
curve = 0.9985 ** torch.arange(1, 201, device=device).view(1, -1, 1)
groups = [{"params": model.encode.parameters()}, {"params": [model.retention], "lr": 1e-5}]
optimizer = torch.optim.Adam(groups, lr=2e-2)
losses = []
for _ in range(40):
    x = torch.randn(32, 8).to(device)
    loss = F.mse_loss(model(x), x[:, None] * curve)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
with torch.no_grad():
    path = model(torch.randn(256, 8).to(device))
faded = 1 - (path[:, -1].norm() / path[:, 0].norm()).item()
print("RESULT " + json.dumps({"mean_loss": sum(losses) / 40, "share_faded": faded}))
