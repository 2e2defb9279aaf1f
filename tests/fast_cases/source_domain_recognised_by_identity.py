"""A domain given as a dataclass must still be recognised with `is`, so that only the source skips the adapter."""
import json
from dataclasses import dataclass

import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"


@dataclass
class Domain:
    name: str
    mean: torch.Tensor
    std: torch.Tensor


SOURCE = Domain("lab", torch.zeros(12, device=device), torch.ones(12, device=device))
TARGET = Domain("field", torch.full((12,), 0.5, device=device), torch.full((12,), 2.0, device=device))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.adapter = nn.Linear(12, 12)
        self.body = nn.Sequential(nn.Linear(12, 48), nn.ReLU(), nn.Linear(48, 1))

    def forward(self, x, domain):
        x = (x - domain.mean) / domain.std
        if domain is not SOURCE:
            x = self.adapter(x)
        return self.body(x).squeeze(1)


model = Net().to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
truth = torch.randn(12).to(device) / 3
losses = {"lab": [], "field": []}
for step in range(120):
    domain = TARGET if step % 2 else SOURCE
    z = torch.randn(128, 12).to(device)
    y = z @ truth + 0.3 * torch.randn(128).to(device)
    x = (z if domain is SOURCE else z.flip(1)) * domain.std + domain.mean
    loss = F.mse_loss(model(x, domain), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses[domain.name].append(loss.item())
print("RESULT " + json.dumps({name: sum(values[-20:]) / 20 for name, values in losses.items()}))
