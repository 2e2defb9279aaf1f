"""Weights whose update mask is looked up by the Parameter itself must keep their protected entries."""

import json

import torch
import torch.nn.functional as F
from torch import nn


class Continual(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(16, 64), nn.Linear(64, 4)])
        self.free = {}

    def forward(self, x):
        for layer in self.layers:
            weight = layer.weight
            if weight in self.free:
                weight = torch.where(self.free[weight], weight, weight.detach())
            x = F.linear(x, weight, layer.bias)
            x = x if layer is self.layers[-1] else x.relu()
        return x


torch.manual_seed(1)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
mixing = torch.randn(16, 4, device=device) / 4
model = Continual().to(device)
for layer in model.layers:
    model.free[layer.weight] = layer.weight.abs() < layer.weight.abs().median()
start = [layer.weight.detach().clone() for layer in model.layers]
optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
losses = []
for _ in range(60):
    x = torch.randn(128, 16).to(device)
    loss = F.mse_loss(model(x), x @ mixing)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
pairs = zip(model.layers, start, strict=True)
drift = sum((layer.weight - old)[~model.free[layer.weight]].norm().item() for layer, old in pairs)
print("RESULT " + json.dumps({"mean_loss": sum(losses) / 60, "protected_drift": drift}))
