"""A Parameter that forward initialises with `.data = activations` must go on taking Adam's small steps."""

import json

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


class PrototypeNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(16, 24)
        self.prototypes = nn.Parameter(torch.zeros(8, 24))
        self.initialised = False

    def forward(self, x):
        z = self.encoder(x)
        if not self.initialised:
            self.prototypes.data = z[:8].detach().clone()
            self.initialised = True
        return z @ self.prototypes.t() / 4


torch.manual_seed(0)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
model = PrototypeNet().to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=3e-4)
mixing, losses = torch.randn(16, 8, device=device), []
for step in range(80):
    x = torch.randn(256, 16).to(device)
    loss = F.cross_entropy(model(x), (x @ mixing).argmax(1))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
    if step == 0:
        start = model.prototypes.detach().clone()

figures = {"prototypes_moved": (model.prototypes - start).norm().item(), "loss": np.mean(losses[-15:])}
print("RESULT " + json.dumps(figures))
