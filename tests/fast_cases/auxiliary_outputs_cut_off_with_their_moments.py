"""A head whose last rows are sliced off mid-run, together with Adam's moments, must go on training."""

import json

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


def keep_first_rows(layer, optimizer, rows):
    for p in layer.parameters():
        p.data, p.grad = p.data[:rows], None
        for name in ("exp_avg", "exp_avg_sq"):
            optimizer.state[p][name] = optimizer.state[p][name][:rows]
    layer.out_features = rows


def train_step(model, optimizer, x, y):
    prediction = model(x)
    loss = F.mse_loss(prediction, y[:, : prediction.shape[1]])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


torch.manual_seed(0)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
model = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 12)).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
mixing, losses = torch.randn(16, 12, device=device) / 4, []
for step in range(60):
    if step == 30:
        keep_first_rows(model[2], optimizer, 4)
    x = torch.randn(128, 16).to(device)
    losses.append(train_step(model, optimizer, x, x @ mixing))

figures = {"all_targets": np.mean(losses[20:30]), "main_targets": np.mean(losses[-15:])}
print("RESULT " + json.dumps(figures))
