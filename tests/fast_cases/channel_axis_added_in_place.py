"""A forward that gives its batch a channel axis with `unsqueeze_` must do so once per batch."""

import json

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


class SignalNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv1d(1, 8, 5, padding=2), nn.Linear(8 * 16, 4)

    def forward(self, signal):
        signal.unsqueeze_(1)
        return self.head(self.conv(signal).tanh().flatten(1))


torch.manual_seed(0)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
model = SignalNet().to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
mixing, losses = torch.randn(16, 4) / 4, []
for _ in range(40):
    batch = torch.randn(128, 16)
    x, y = batch.to(device), (batch @ mixing).to(device)
    loss = F.mse_loss(model(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())

figures = {"early": np.mean(losses[:10]), "late": np.mean(losses[-10:])}
print("RESULT " + json.dumps(figures))
