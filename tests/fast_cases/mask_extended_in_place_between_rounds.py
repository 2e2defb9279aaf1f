"""In some passes, a model writes to a mask that one of its parts has read. Compiled code would need it for backward."""

import json
import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
np.random.seed(0)
random.seed(0)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def mlp(a, h, b):
    return nn.Sequential(nn.Linear(a, h), nn.Tanh(), nn.Linear(h, h), nn.Tanh(), nn.Linear(h, b))


def norm(module):
    return sum(p.detach().double().pow(2).sum() for p in module.parameters()).sqrt().item()


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp(16, 16, 16)

    def forward(self, x, mask):
        return self.body(x * (1 - mask)) * (mask + 0.5)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.gate, self.head, self.rounds = nn.Linear(16, 16), Gate(), nn.Linear(16, 4), 1

    def forward(self, x):
        mask = torch.zeros_like(x)
        h = self.stem(x)
        for i in range(self.rounds):
            if i:
                mask[:, np.random.randint(16)] = 1
            h = h + self.gate(h, mask)
            if h.abs().max() > 100:
                break
        return self.head(h)


model = Net().to(device)
opt = torch.optim.AdamW(model.parameters(), lr=5e-3, weight_decay=0.5)
true, losses = torch.randn(16, 4) / 4, []
for step in range(30):
    model.rounds = random.choice([1, 1, 1, 2, 3])
    x = torch.randn(64, 16)
    x, y = x.to(device), (x @ true + 0.3 * torch.randn(64, 4)).to(device)
    loss = F.mse_loss(model(x), y)
    opt.zero_grad()
    loss.backward()
    opt.step()
    losses.append(loss.item())
print("RESULT " + json.dumps({"loss": np.mean(losses[-10:]), "w": norm(model.gate)}))
