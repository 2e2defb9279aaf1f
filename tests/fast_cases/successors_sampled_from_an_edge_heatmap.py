"""Rows of a city-by-city softmax must sum to one closely enough for NumPy to sample from them."""

import json

import numpy as np
import torch
from torch import nn


class Heatmap(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Sequential(nn.Linear(2, 32), nn.Tanh())
        self.query, self.key = nn.Linear(32, 16), nn.Linear(32, 16)

    def forward(self, cities):
        h = self.embed(cities)
        return torch.softmax(self.query(h) @ self.key(h).transpose(1, 2) / 4, dim=-1)


torch.manual_seed(8)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
np.random.seed(0)
model = Heatmap().to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
losses, hops = [], []
for step in range(50):
    cities = torch.randn(32, 10, 2).to(device)
    distances = torch.cdist(cities, cities)
    heat = model(cities)
    loss = (heat * distances).sum(-1).mean() + 0.5 * (heat * (heat + 1e-9).log()).sum(-1).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append((heat * distances).sum(-1).mean().item())
    if step % 4 == 0:
        rows, lengths = heat.detach().cpu().numpy().reshape(-1, 10), distances.cpu().numpy().reshape(-1, 10)
        hops += [length[np.random.choice(10, p=row)] for row, length in zip(rows, lengths, strict=True)]
print("RESULT " + json.dumps({"expected_hop": sum(losses) / 50, "sampled_hop": float(np.mean(hops))}))
