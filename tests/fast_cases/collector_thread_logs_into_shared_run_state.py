"""Episodes that a collector thread records in the run's dict, from which the model reads a setting, must all stay."""

import json
import queue
import threading
import time

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


class Value(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.run = run
        self.mlp = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4))

    def forward(self, x):
        return self.mlp(x * self.run["observation_scale"])


def collect(run, rollouts):
    rng = np.random.default_rng(0)
    mixing = rng.standard_normal((16, 4), dtype=np.float32) / 4
    for _ in range(50):
        time.sleep(0.01)  # stands for the environment
        observations = rng.standard_normal((128, 16), dtype=np.float32)
        returns = observations @ mixing
        run["returns"].append(float(np.abs(returns).mean()))
        run["frames"] += len(observations)
        rollouts.put((observations, returns))


torch.manual_seed(0)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
run, rollouts = {"observation_scale": 0.5, "frames": 0, "returns": []}, queue.Queue()
model = Value(run).to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
collector = threading.Thread(target=collect, args=(run, rollouts))
collector.start()
losses = []
for _ in range(50):
    x, y = (torch.from_numpy(part).to(device) for part in rollouts.get())
    loss = F.mse_loss(model(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
collector.join()

figures = {"loss": np.mean(losses[-10:]), "frames": run["frames"], "episodes": len(run["returns"])}
print("RESULT " + json.dumps(figures))
