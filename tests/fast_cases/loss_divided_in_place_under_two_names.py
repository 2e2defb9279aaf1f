"""A loss that is divided in place for accumulation must be divided under its other name, which is logged."""

import json

import torch
import torch.nn.functional as F
from torch import nn

ACCUMULATE, WEIGHT_PENALTY = 4, 0.0

torch.manual_seed(16)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
model = nn.Sequential(nn.Linear(12, 48), nn.ReLU(), nn.Linear(48, 4)).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
update_losses, running = [], 0.0
for step in range(80):
    x = torch.randn(64, 12).to(device)
    y = x[:, :4].argmax(1)
    logits = model(x)
    task_loss = F.cross_entropy(logits, y)
    loss = task_loss
    if WEIGHT_PENALTY:
        loss += WEIGHT_PENALTY * sum(p.square().sum() for p in model.parameters())
    loss /= ACCUMULATE
    loss.backward()
    running += task_loss.item()
    if (step + 1) % ACCUMULATE == 0:
        optimizer.step()
        optimizer.zero_grad()
        update_losses.append(running)
        running = 0.0
print("RESULT " + json.dumps({"mean_loss": sum(update_losses) / 20, "late_loss": sum(update_losses[-5:]) / 5}))
