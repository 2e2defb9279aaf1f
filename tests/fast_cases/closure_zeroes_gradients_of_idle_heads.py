"""Heads that a closure's task does not use keep zero gradients, so weight decay and momentum still move them."""

import json

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
trunk = nn.Sequential(nn.Linear(16, 32), nn.Tanh()).to(device)
heads = nn.ModuleList(nn.Linear(32, 4) for _ in range(3)).to(device)
optimizer = torch.optim.SGD([*trunk.parameters(), *heads.parameters()], lr=0.05, momentum=0.8, weight_decay=0.05)
maps = torch.randn(3, 16, 4) / 4


def train_step(x, y, head):
    def closure():
        optimizer.zero_grad(set_to_none=False)
        loss = F.mse_loss(head(trunk(x)), y)
        loss.backward()
        return loss

    return optimizer.step(closure).item()


losses = []
for step in range(60):
    task = step // 20
    x = torch.randn(128, 16)
    losses.append(train_step(x.to(device), (x @ maps[task]).to(device), heads[task]))

figures = {
    "loss": np.mean(losses[-10:]),
    "first_head": heads[0].weight.norm().item(),
    "second_head": heads[1].weight.norm().item(),
}
print("RESULT " + json.dumps(figures))
