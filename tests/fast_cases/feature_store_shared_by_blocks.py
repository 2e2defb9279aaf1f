"""Features that blocks hand to a plain store object, as prompt-to-prompt's do, must convert to NumPy."""

import json

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


class FeatureStore:
    def __init__(self):
        self.latest = {}

    def __call__(self, name, features):
        self.latest[name] = features.detach()


class Block(nn.Module):
    def __init__(self, name, store):
        super().__init__()
        self.name, self.store = name, store
        self.up, self.down = nn.Linear(16, 48), nn.Linear(48, 16)

    def forward(self, x):
        hidden = F.gelu(self.up(x))
        self.store(self.name, hidden)
        return x + self.down(hidden)


torch.manual_seed(6)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
store = FeatureStore()
model = nn.Sequential(Block("early", store), Block("late", store)).to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
losses, sizes = [], []
for step in range(50):
    x = torch.randn(128, 16).to(device)
    loss = F.mse_loss(model(x), x.roll(1, 1))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
    if step % 10 == 9:
        sizes.append(float(np.linalg.norm(store.latest["late"].cpu().numpy(), 2)))
print("RESULT " + json.dumps({"mean_loss": sum(losses) / 50, "top_singular_value": sum(sizes) / 5}))
