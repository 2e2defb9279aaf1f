"""What a forward hands to a global monitor object can be read with NumPy."""
import json
import random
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

class Monitor:
    def __init__(self):
        self.latest = {}

    def record(self, name, value):
        self.latest[name] = value.detach()

monitor = Monitor()

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = mlp(16, 32), mlp(32, 4)

    def forward(self, x):
        h = self.body(x)
        monitor.record("hidden", h)
        return self.head(h)

model = Net().to(device)
opt = torch.optim.AdamW(model.parameters(), lr=3e-3)
spreads = []
loader = DataLoader(TensorDataset(X[:512], Y[:512]), batch_size=32, shuffle=True)
losses, step = [], 0
for epoch in range(7):
    model.train()
    for x, y in loader:
        x, y = x.to(device), y.to(device)
        loss = F.cross_entropy(model(x), y)
        opt.zero_grad()
        loss.backward()
        opt.step()
        losses.append(loss.item())
        step += 1
    spreads.append(float(monitor.latest["hidden"].cpu().numpy().std()))
model.eval()
with torch.no_grad():
    val = F.cross_entropy(model(x_val), y_val).item()
print("RESULT " + json.dumps({"train": float(np.mean(losses[-32:])), "val": val, "spread": spreads[-1]}))
