"""A layer that is applied frame by frame to a long recording must get the sum of all frames' gradients."""

import json

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


class FrameScorer(nn.Module):
    def __init__(self):
        super().__init__()
        self.score = nn.Linear(6, 2)

    def forward(self, recording):
        if recording.isnan().any():
            raise ValueError("the recording has gaps")
        return torch.stack([self.score(frame) for frame in recording]).mean(0)


torch.manual_seed(0)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
model = FrameScorer().to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.03)
mixing, losses = torch.randn(6, 2), []
for _ in range(30):
    levels = torch.randn(16, 6)
    recording = (levels + 0.1 * torch.randn(1000, 16, 6)).to(device)
    target = (levels @ mixing).to(device)
    loss = F.mse_loss(model(recording), target)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())

figures = {"first": np.mean(losses[:10]), "last": np.mean(losses[-10:])}
print("RESULT " + json.dumps(figures))
