"""Logits whose gradient is retained after the loss is computed must hold it, to score each sample's difficulty."""

import json

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
inputs = torch.randn(1024, 16)
labels = (inputs @ torch.randn(16, 5)).argmax(1).to(device)
inputs = inputs.to(device)
model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 5)).to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
difficulty, losses = torch.zeros(1024, device=device), []
for _ in range(6):
    for rows in torch.randperm(1024).to(device).split(128):
        x, y = inputs[rows], labels[rows]
        logits = model(x)
        loss = F.cross_entropy(logits, y)
        logits.retain_grad()
        optimizer.zero_grad()
        loss.backward()
        difficulty[rows] += logits.grad.norm(dim=1) * len(rows)
        optimizer.step()
        losses.append(loss.item())

figures = {"loss": np.mean(losses[-8:]), "difficulty": difficulty.mean().item()}
print("RESULT " + json.dumps(figures))
