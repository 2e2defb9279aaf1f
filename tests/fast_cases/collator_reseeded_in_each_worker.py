"""A worker_init_fn reaches the collator through the loader, and has to find the script's own object there."""

import json

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

torch.manual_seed(0)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")


class NoisyCollator:
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __call__(self, rows):
        x = torch.stack(rows)
        return x + torch.from_numpy(self.rng.normal(size=x.shape)).float(), x


def seed_worker(worker_id):
    loader.collate_fn.rng = np.random.default_rng(torch.initial_seed())


data = [torch.zeros(16) + i % 2 for i in range(64)]
loader = DataLoader(data, batch_size=16, num_workers=2, collate_fn=NoisyCollator(), worker_init_fn=seed_worker)
model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 16)).to(device)
opt = torch.optim.Adam(model.parameters(), lr=1e-2)
losses, distinct = [], set()
for epoch in range(4):
    for noisy, clean in loader:
        distinct.add(noisy.sum().item())
        noisy, clean = noisy.to(device), clean.to(device)
        loss = F.mse_loss(model(noisy), clean)
        opt.zero_grad()
        loss.backward()
        opt.step()
        losses.append(loss.item())
print("RESULT " + json.dumps({"loss": np.mean(losses[-10:]), "distinct_batches": len(distinct)}))
