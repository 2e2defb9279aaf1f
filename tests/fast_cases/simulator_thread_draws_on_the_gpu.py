"""A background thread that simulates the next batches with random numbers on the device must not be disturbed."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


def simulate(mixing):
    state = torch.zeros(1024, 16, device=mixing.device)
    for _ in range(10):
        state = state + torch.randn_like(state) / 10**0.5
        time.sleep(0.001)  # stands for the solver
    return state, state @ mixing + torch.randn(1024, 4, device=mixing.device)


torch.manual_seed(0)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
mixing = (torch.randn(16, 4) / 4).to(device)
model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4)).to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
losses = []
with ThreadPoolExecutor(1) as pool:
    ahead = [pool.submit(simulate, mixing) for _ in range(4)]
    for _ in range(60):
        x, y = ahead.pop(0).result()
        ahead.append(pool.submit(simulate, mixing))
        loss = F.mse_loss(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())

figures = {"whole_run": np.mean(losses), "late": np.mean(losses[-30:])}
print("RESULT " + json.dumps(figures))
