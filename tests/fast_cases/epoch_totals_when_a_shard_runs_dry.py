"""Sums of `.item()` must be plain, complete numbers when a shard ends through StopIteration in the inner loop."""

import json
import math
import statistics

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


def train_on(shard, model, optimizer, weight):
    total, correct, seen, curve = 0, 0, 0, []
    while True:
        try:
            for _ in range(4):
                x, y = next(shard)
                logits = model(x)
                loss = F.cross_entropy(logits, y)
                loss.backward()
                total += weight * loss.item() * len(x)
                correct += (logits.argmax(1) == y).sum().item()
                curve.append(loss.item() / math.log(2))
                seen += len(x)
        except StopIteration:
            break
        finally:
            optimizer.step()
            optimizer.zero_grad()
    return json.dumps({"loss": total / seen, "correct": correct, "median_bits": statistics.median(curve)})


torch.manual_seed(0)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
model = nn.Sequential(nn.Linear(16, 48), nn.ReLU(), nn.Linear(48, 4)).to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
mixing, log = torch.randn(16, 4, device=device), []
for weight in np.linspace(0.5, 1.5, 5):
    data = torch.randn(18, 128, 16).to(device)
    log.append(train_on(zip(data, (data @ mixing).argmax(2), strict=True), model, optimizer, weight))

figures = json.loads(log[-1])
print("RESULT " + json.dumps(figures))
