"""A cache dataclass that is returned and passed back holds each step's state."""
import json
import random
from dataclasses import dataclass, field
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
random.seed(0)
np.random.seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
X = torch.randn(768, 16)
Y = (X @ torch.randn(16, 4) + 1.5 * torch.randn(768, 4)).argmax(1)
x_val, y_val = X[512:].to(device), Y[512:].to(device)

def mlp(n_in, n_out):
    return nn.Sequential(nn.Linear(n_in, 32), nn.GELU(), nn.Linear(32, n_out))

@dataclass
class Cache:
    hidden: torch.Tensor
    earlier: list = field(default_factory=list)

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.GRUCell(16, 32), mlp(32, 4)

    def forward(self, x, cache=None):
        h = self.cell(x, None if cache is None else cache.hidden)
        earlier = [] if cache is None else cache.earlier
        return self.head(h), Cache(h, earlier)

model = Net().to(device)
opt = torch.optim.AdamW(model.parameters(), lr=3e-3)
loader = DataLoader(TensorDataset(X[:512], Y[:512]), batch_size=32, shuffle=True)
losses, step = [], 0
for epoch in range(7):
    model.train()
    for x, y in loader:
        x, y = x.to(device), y.to(device)
        with torch.no_grad():
            cache, trail = Cache(torch.zeros(len(x), 32, device=device)), []
            cache.earlier = trail
            for _ in range(2):
                _, cache = model(x, cache)
                cache.earlier.append(cache.hidden)
        logits, _ = model(x, Cache(cache.hidden))
        loss = F.cross_entropy(logits, y)
        opt.zero_grad()
        loss.backward()
        opt.step()
        losses.append(loss.item())
        step += 1
model.eval()
with torch.no_grad():
    val = F.cross_entropy(model(x_val)[0], y_val).item()
print("RESULT " + json.dumps({"train": float(np.mean(losses[-32:])), "val": val, "trail": len(trail)}))
