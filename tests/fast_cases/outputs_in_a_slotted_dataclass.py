"""Results that come back in a dataclass with slots must convert to NumPy like any other output."""

import json
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn


@dataclass(slots=True)
class Output:
    prediction: torch.Tensor
    embedding: torch.Tensor


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(16, 32), nn.Linear(32, 4)

    def forward(self, x):
        embedding = self.body(x).tanh()
        return Output(self.head(embedding), embedding)


torch.manual_seed(0)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
model = Net().to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
mixing, losses, spreads = torch.randn(16, 4) / 4, [], []
for step in range(40):
    batch = torch.randn(128, 16)
    x, y = batch.to(device), (batch @ mixing).to(device)
    output = model(x)
    loss = (output.prediction - y).pow(2).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
    if step % 10 == 9:
        spreads.append(float(np.linalg.svd(output.embedding.detach().cpu().numpy(), compute_uv=False)[0]))

figures = {"loss": np.mean(losses[-10:]), "top_singular_value": np.mean(spreads)}
print("RESULT " + json.dumps(figures))
