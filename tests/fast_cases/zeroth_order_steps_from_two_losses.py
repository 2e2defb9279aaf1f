"""Forward-only training, as in MeZO, must get its slope from two losses at weights 1e-5 apart."""

import json

import torch
import torch.nn.functional as F
from torch import nn

EPSILON, RATE, DIRECTIONS = 1e-5, 0.03, 4

torch.manual_seed(30)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 2)).to(device)


@torch.no_grad()
def shift(direction, amount):
    for parameter, part in zip(model.parameters(), direction, strict=True):
        parameter.add_(part, alpha=amount)


@torch.no_grad()
def measure(x, y):
    return F.mse_loss(model(x), y).item()


losses, slopes = [], []
for _ in range(60):
    x = torch.randn(128, 6).to(device)
    y = x[:, :2] + 0.3 * torch.randn(128, 2).to(device)
    for _ in range(DIRECTIONS):
        direction = [torch.randn(p.shape).to(device) for p in model.parameters()]
        shift(direction, EPSILON)
        above = measure(x, y)
        shift(direction, -2 * EPSILON)
        below = measure(x, y)
        slopes.append((above - below) / (2 * EPSILON))
        shift(direction, EPSILON - RATE / DIRECTIONS * slopes[-1])
    losses.append(above)
print("RESULT " + json.dumps({"late_loss": sum(losses[-20:]) / 20, "mean_slope": sum(map(abs, slopes)) / len(slopes)}))
