"""Feedback weights that are swapped in through `.data` between forward and backward must carry the error."""

import contextlib
import json

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


@contextlib.contextmanager
def feedback_weights(layer, feedback):
    forward_weights = layer.weight.data.clone()
    layer.weight.data.copy_(feedback)
    yield
    layer.weight.data.copy_(forward_weights)


torch.manual_seed(0)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
model = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 4)).to(device)
feedback = torch.randn(4, 64, device=device) / 4
optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
mixing, losses, norms = torch.randn(16, 4, device=device) / 4, [], []
for _ in range(50):
    x = torch.randn(128, 16).to(device)
    loss = F.mse_loss(model(x), x @ mixing)
    optimizer.zero_grad()
    with feedback_weights(model[2], feedback):
        loss.backward()
    norms.append(model[0].weight.grad.norm().item())
    optimizer.step()
    losses.append(loss.item())

figures = {"first_layer_gradient": np.mean(norms), "loss": np.mean(losses[-15:])}
print("RESULT " + json.dumps(figures))
