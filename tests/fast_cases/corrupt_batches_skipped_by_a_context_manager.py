"""A batch whose likelihood raises ValueError must be skipped by the `with` block before it updates anything."""
import contextlib
import json

import torch
import torch.nn as nn
import torch.nn.functional as F
from torch.distributions import Poisson

torch.manual_seed(2)
device = "cuda" if torch.cuda.is_available() else "cpu"
skipped = []


@contextlib.contextmanager
def skipping_bad_batches(step):
    try:
        yield
    except ValueError:
        skipped.append(step)


class CountModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))

    def forward(self, x, counts):
        rate = F.softplus(self.net(x)).squeeze(1) + 1e-3
        return -Poisson(rate).log_prob(counts).mean()


model = CountModel().to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
losses = []
for step in range(100):
    x = torch.randn(128, 8)
    counts = torch.poisson((0.5 * x[:, 0] + 0.5).exp())
    if step % 23 == 22:
        x[3, 2] = float("nan")  # a sensor dropped out
    with skipping_bad_batches(step):
        loss = model(x.to(device), counts.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
print("RESULT " + json.dumps({"loss": sum(losses[-20:]) / 20, "skipped": len(skipped)}))
