"""An entropy over masked actions that is only logged must not send its undefined gradient to the weights."""

import json

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 6))

    def forward(self, state, legal):
        logits = self.net(state).masked_fill(~legal, -1e9)
        p = logits.softmax(1)
        return logits, torch.special.entr(p).sum(1).mean()


torch.manual_seed(0)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
model = Policy().to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
expert, losses, entropies = torch.randn(16, 6), [], []
for _ in range(50):
    state, legal = torch.randn(128, 16), torch.rand(128, 6) > 0.3
    legal[:, 0] = True
    action = (state @ expert).masked_fill(~legal, -1e9).argmax(1)
    state, legal, action = state.to(device), legal.to(device), action.to(device)
    logits, entropy = model(state, legal)
    loss = F.cross_entropy(logits, action)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
    entropies.append(entropy.item())

figures = {"entropy": np.mean(entropies[-15:]), "loss": np.mean(losses[-15:])}
print("RESULT " + json.dumps(figures))
