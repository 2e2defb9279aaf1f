"""A helper that hooks the features between encoder and head, after the loss is computed, must damp their gradient."""

import json

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


def damp_gradient(tensor, factor):
    tensor.register_hook(lambda grad: grad * factor)


torch.manual_seed(0)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
encoder = nn.Sequential(nn.Linear(16, 48), nn.Tanh()).to(device)
head = nn.Linear(48, 4).to(device)
optimizer = torch.optim.SGD([*encoder.parameters(), *head.parameters()], lr=0.05)
start = encoder[0].weight.detach().clone()
mixing, losses = torch.randn(16, 4, device=device) / 4, []
for _ in range(50):
    x = torch.randn(128, 16).to(device)
    y = x @ mixing
    features = encoder(x)
    prediction = head(features)
    loss = F.mse_loss(prediction, y)
    damp_gradient(features, 0.1)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())

figures = {"encoder_moved": (encoder[0].weight - start).norm().item(), "loss": np.mean(losses[-15:])}
print("RESULT " + json.dumps(figures))
