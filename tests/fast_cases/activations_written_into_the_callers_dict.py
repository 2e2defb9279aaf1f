"""Activations that forward puts into a dict from its caller must convert to NumPy for an effective-rank probe."""

import json

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(16, 48), nn.Linear(48, 48)])
        self.out = nn.Linear(48, 5)

    def forward(self, x, end_points=None):
        for depth, layer in enumerate(self.layers):
            x = F.relu(layer(x))
            if end_points is not None:
                end_points[f"layer{depth}"] = x
        return self.out(x)


def effective_rank(features):
    spectrum = np.linalg.svd(features.detach().cpu().numpy(), compute_uv=False)
    spectrum = spectrum / spectrum.sum() + 1e-12
    return float(np.exp(-(spectrum * np.log(spectrum)).sum()))


torch.manual_seed(0)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
model = Net().to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
mixing, losses, ranks = torch.randn(16, 5, device=device), [], []
for step in range(50):
    x, end_points = torch.randn(128, 16).to(device), {}
    loss = F.cross_entropy(model(x, end_points), (x @ mixing).argmax(1))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
    if step % 5 == 0:
        ranks.append(effective_rank(end_points["layer1"]))

figures = {"rank": np.mean(ranks), "loss": np.mean(losses[-15:])}
print("RESULT " + json.dumps(figures))
