"""`except RECOVERABLE` must catch a distribution's ValueError in the step that caused it."""
import json

import torch
import torch.nn as nn
import torch.nn.functional as F
from torch.distributions import LogNormal

torch.manual_seed(3)
device = "cuda" if torch.cuda.is_available() else "cpu"
RECOVERABLE = (ValueError, FloatingPointError)


class Survival(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(10, 32), nn.SiLU(), nn.Linear(32, 2))

    def forward(self, x, duration):
        loc, raw = self.body(x).unbind(1)
        return -LogNormal(loc, F.softplus(raw) + 0.05).log_prob(duration).mean()


def make_batch(step):
    x = torch.randn(128, 10)
    duration = (0.6 * x[:, 0] + 0.5 * torch.randn(128) + 1).exp()
    if step % 19 == 18:
        duration[5] = -1.0  # unknown
    return x.to(device), duration.to(device)


def main():
    model = Survival().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    losses, skipped = [], 0
    for step in range(100):
        x, duration = make_batch(step)
        try:
            loss = model(x, duration)
        except RECOVERABLE:
            skipped += 1
            continue
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    print("RESULT " + json.dumps({"loss": sum(losses[-20:]) / 20, "skipped": skipped}))


main()
