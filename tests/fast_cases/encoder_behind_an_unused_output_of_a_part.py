"""An encoder that only feeds an output which the loss leaves out has no gradient, so AdamW must not decay it."""

import json

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def mlp(a, h, b):
    return nn.Sequential(nn.Linear(a, h), nn.Tanh(), nn.Linear(h, h), nn.Tanh(), nn.Linear(h, b))


def norm(module):
    return sum(p.detach().double().pow(2).sum() for p in module.parameters()).sqrt().item()


class Fusion(nn.Module):
    def __init__(self):
        super().__init__()
        self.shared, self.main, self.side = nn.Linear(16, 16), nn.Linear(16, 4), nn.Linear(32, 4)

    def forward(self, a, b):
        h = self.shared(a).tanh()
        return self.main(h), self.side(torch.cat([h, b], 1))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.image, self.text, self.fusion = mlp(16, 16, 16), mlp(16, 16, 16), Fusion()

    def forward(self, x):
        if x.isnan().any():
            raise ValueError("the batch is corrupt")
        alone, _ = self.fusion(self.image(x), self.text(x))
        return alone


model = Net().to(device)
opt = torch.optim.AdamW(model.parameters(), lr=5e-3, weight_decay=1.0)
true, losses = torch.randn(16, 4) / 4, []
for step in range(30):
    x = torch.randn(64, 16)
    x, y = x.to(device), (x @ true + 0.3 * torch.randn(64, 4)).to(device)
    loss = F.mse_loss(model(x), y)
    opt.zero_grad()
    loss.backward()
    opt.step()
    losses.append(loss.item())
print(
    "RESULT "
    + json.dumps(
        {
            "loss": np.mean(losses[-10:]),
            "text": norm(model.text),
            "side": norm(model.fusion.side),
            "main": norm(model.fusion.main),
        }
    )
)
