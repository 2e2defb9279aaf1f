"""A dataset with a generator of its own, a read counter and a noise level set by the loop must behave as before."""
import json

import numpy as np
import torch
from torch.utils import data as tud

device = "cuda" if torch.cuda.is_available() else "cpu"


class Noisy(tud.Dataset):
    def __init__(self):
        self.rng, self.reads, self.noise = np.random.default_rng(44), 0, 1.0

    def __len__(self):
        return 192

    def __getitem__(self, index):
        self.reads += 1
        x = self.rng.normal(size=5).astype(np.float32)
        return {"x": x, "y": np.float32(x[0] - x[1] + self.noise * self.rng.normal())}


torch.manual_seed(44)
dataset = Noisy()
net = torch.nn.Sequential(torch.nn.Linear(5, 16), torch.nn.ELU(), torch.nn.Linear(16, 1)).to(device)
optimizer = torch.optim.NAdam(net.parameters(), lr=0.01)
losses = []
for epoch in range(4):
    for batch in tud.DataLoader(dataset, 32, shuffle=True):
        batch = {name: value.to(device) for name, value in batch.items()}
        error = (net(batch["x"])[:, 0] - batch["y"]).square()
        optimizer.zero_grad()
        error.backward(torch.full_like(error, 1 / 32))
        optimizer.step()
        dataset.noise *= 0.95
        losses.append(error.mean().item())
print("RESULT " + json.dumps({"final_loss": float(np.mean(losses[-6:])), "reads": float(dataset.reads)}))
