"""A hook that sums activation times gradient to rank units for pruning must see each batch once."""

import functools
import json

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.out = nn.Linear(16, 64), nn.Linear(64, 4)
        self.importance = torch.zeros(64, device=device)

    def rank(self, activation, grad):
        self.importance += (activation * grad).abs().sum(0)

    def forward(self, x):
        h = F.gelu(self.hidden(x))
        if h.requires_grad:
            h.register_hook(functools.partial(self.rank, h.detach()))
        return self.out(h)


torch.manual_seed(0)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
model = Net().to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
mixing, losses = torch.randn(16, 4, device=device) / 4, []
for _ in range(40):
    x = torch.randn(128, 16).to(device)
    loss = F.mse_loss(model(x), x @ mixing)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())

figures = {"importance": model.importance.mean().item(), "loss": np.mean(losses[-10:])}
print("RESULT " + json.dumps(figures))
