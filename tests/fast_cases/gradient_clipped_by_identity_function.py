"""An identity Function that clamps the gradient flowing into the encoder must clamp it at its true size."""

import json

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


class ClipGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, limit):
        ctx.limit = limit
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-ctx.limit, ctx.limit), None


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.head = nn.Linear(16, 32), nn.Linear(32, 4)

    def forward(self, x):
        return self.head(ClipGradient.apply(self.encoder(x).tanh(), 0.01))


torch.manual_seed(0)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
model = Net().to(device)
start = model.encoder.weight.detach().clone()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
mixing, losses = torch.randn(16, 4) / 4, []
for _ in range(40):
    batch = torch.randn(128, 16)
    x, y = batch.to(device), (batch @ mixing).to(device)
    loss = F.mse_loss(model(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())

figures = {"loss": np.mean(losses[-10:]), "encoder_moved": (model.encoder.weight - start).norm().item()}
print("RESULT " + json.dumps(figures))
