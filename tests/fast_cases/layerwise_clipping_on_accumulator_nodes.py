"""Hooks on the weights' AccumulateGrad nodes, as Horovod and DeepSpeed register them, must run at every step."""

import json

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


def clip_when_ready(param, limit, norms):
    def hook(*_):
        norm = param.grad.norm()
        norms.append(norm)
        param.grad.mul_((limit / (norm + 1e-6)).clamp(max=1.0))

    accumulator = param.expand_as(param).grad_fn.next_functions[0][0]
    accumulator.register_hook(hook)
    return accumulator


torch.manual_seed(0)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4)).to(device)
norms = []
accumulators = [clip_when_ready(p, 0.05, norms) for p in model.parameters()]
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
mixing, losses = torch.randn(16, 4) / 4, []
for _ in range(40):
    batch = torch.randn(128, 16)
    x, y = batch.to(device), (batch @ mixing).to(device)
    loss = F.mse_loss(model(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())

figures = {"loss": np.mean(losses[-10:]), "clips": len(norms), "mean_norm": torch.stack(norms).mean().item()}
print("RESULT " + json.dumps(figures))
