"""Predictions that forward averages into a memory-mapped table must enter it once per visit."""

import json
import tempfile

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


class Ensembled(nn.Module):
    def __init__(self, table):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(12, 32), nn.ReLU(), nn.Linear(32, 3))
        self.table = table

    def forward(self, x, rows):
        logits = self.net(x)
        rows = rows.cpu().numpy()
        self.table[rows] = 0.9 * self.table[rows] + 0.1 * logits.detach().float().softmax(1).cpu().numpy()
        return logits


torch.manual_seed(3)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
features = torch.randn(1024, 12).to(device)
labels = features[:, :3].argmax(1)
with tempfile.TemporaryDirectory() as folder:
    table = np.memmap(f"{folder}/ensemble.dat", dtype=np.float32, mode="w+", shape=(1024, 3))
    model = Ensembled(table).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    losses = []
    for step in range(40):
        rows = torch.arange(128, device=device) + step % 8 * 128
        loss = F.cross_entropy(model(features[rows], rows), labels[rows])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    mass = np.array(table).sum(1)
print(
    "RESULT "
    + json.dumps({"mean_loss": sum(losses) / 40, "mean_mass": float(mass.mean()), "most_mass": float(mass.max())})
)
