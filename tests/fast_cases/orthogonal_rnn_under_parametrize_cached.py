"""An orthogonal recurrent weight that is computed once a step under `parametrize.cached()` must get gradients."""

import json

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


class OrthogonalRNN(nn.Module):
    def __init__(self):
        super().__init__()
        self.read, self.out = nn.Linear(4, 24), nn.Linear(24, 4)
        self.recur = nn.utils.parametrizations.orthogonal(nn.Linear(24, 24, bias=False), orthogonal_map="cayley")

    def forward(self, sequence):
        h = sequence.new_zeros(sequence.shape[1], 24)
        for x in sequence:
            h = torch.tanh(self.read(x) + self.recur(h))
        return self.out(h)


torch.manual_seed(0)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
model = OrthogonalRNN().to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
losses = []
for _ in range(50):
    sequence = torch.randn(5, 128, 4).to(device)
    with nn.utils.parametrize.cached():
        prediction = model(sequence)
    loss = F.mse_loss(prediction, sequence[2])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())

figures = {"first": np.mean(losses[:10]), "last": np.mean(losses[-15:])}
print("RESULT " + json.dumps(figures))
