"""The past and future that collate cuts from one window must follow when the loop normalises the window."""

import json

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader


def collate(series):
    window = torch.stack(series)
    return {"window": window, "past": window[:, :-4], "future": window[:, -4:]}


torch.manual_seed(21)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
phases = 6.28 * torch.rand(1600, 1)
series = 8 + 3 * torch.sin(0.4 * torch.arange(24) + phases) + torch.randn(1600, 24)
mean, spread = series.mean().item(), series.std().item()
loader = DataLoader(list(series), batch_size=32, shuffle=True, collate_fn=collate)
model = nn.Sequential(nn.Linear(20, 32), nn.ReLU(), nn.Linear(32, 4)).to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
losses = []
for batch in loader:
    batch["window"].sub_(mean).div_(spread)
    past, future = batch["past"].to(device), batch["future"].to(device)
    loss = F.mse_loss(model(past), future)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
print("RESULT " + json.dumps({"mean_loss": sum(losses) / len(losses), "late_loss": sum(losses[-15:]) / 15}))
