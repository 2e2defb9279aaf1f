"""A loop that skips a batch and lowers its rate when the gradient norm is not finite must still see that norm."""

import json

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4)).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
inputs = torch.randn(60, 128, 16)
targets = inputs @ torch.randn(16, 4) / 4
targets[[11, 23, 37], 7, 2] = float("nan")  # missing measurements
losses, skipped = [], 0
for step in range(60):
    x, y = inputs[step].to(device), targets[step].to(device)
    loss = F.mse_loss(model(x), y)
    optimizer.zero_grad()
    loss.backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    if not torch.isfinite(norm):
        skipped += 1
        optimizer.param_groups[0]["lr"] *= 0.5
        continue
    optimizer.step()
    losses.append(loss.item())

figures = {"loss": np.mean(losses[-10:]), "skipped": skipped}
print("RESULT " + json.dumps(figures))
