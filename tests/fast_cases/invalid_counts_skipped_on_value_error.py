"""Batches with a missing-value code, which a Poisson likelihood rejects with ValueError, must still be skipped."""

import json

import torch
from torch import nn


class CountModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, x, counts):
        rate = self.net(x).squeeze(1).exp()
        return -torch.distributions.Poisson(rate).log_prob(counts).mean()


torch.manual_seed(15)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
model = CountModel().to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
losses, skipped = [], 0
for step in range(60):
    x = torch.randn(128, 8)
    counts = torch.poisson((1 + 0.5 * x[:, 0]).exp())
    if step % 12 == 11:
        counts[:4] = -1  # the survey's code for "no answer"
    x, counts = x.to(device), counts.to(device)
    try:
        loss = model(x, counts)
    except ValueError:
        skipped += 1
        continue
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
print("RESULT " + json.dumps({"mean_loss": sum(losses) / len(losses), "skipped": skipped}))
