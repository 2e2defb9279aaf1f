"""Eval mode between forward and backward must not change the gradient when a second head joins the loss."""

import json

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(16, 64), nn.BatchNorm1d(64, momentum=0.01), nn.ReLU())
        self.classify, self.reconstruct = nn.Linear(64, 5), nn.Linear(64, 16)

    def forward(self, x):
        h = self.body(x)
        return self.classify(h), self.reconstruct(h)


torch.manual_seed(0)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
model = Net().to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
mixing, accuracies, norms = torch.randn(16, 5, device=device), [], []
for step in range(50):
    signal = torch.randn(512, 16).to(device)
    x, y = 4 * signal + 3, (signal @ mixing).argmax(1)
    model.train()
    logits, reconstruction = model(x)
    loss = F.cross_entropy(logits, y)
    if step >= 25:
        loss = loss + F.mse_loss(reconstruction, signal)
    model.eval()
    with torch.no_grad():
        accuracies.append((model(x)[0].argmax(1) == y).float().mean().item())
    optimizer.zero_grad()
    loss.backward()
    norms.append(nn.utils.clip_grad_norm_(model.parameters(), 100.0).item())
    optimizer.step()

figures = {"largest_late_norm": max(norms[20:]), "mean_norm": np.mean(norms), "accuracy": np.mean(accuracies[-15:])}
print("RESULT " + json.dumps(figures))
