"""Maps that a patched forward puts in a closure's list can be plotted."""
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

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.attn, self.head = nn.Linear(4, 16), nn.MultiheadAttention(16, 2, batch_first=True), mlp(64, 4)

    def forward(self, x):
        h = self.embed(x.view(-1, 4, 4))
        return self.head((h + self.attn(h, h, h, need_weights=False)[0]).flatten(1))

def capture_maps(attn):
    maps, original = [], attn.forward
    def forward(*args, **kwargs):
        out, weights = original(*args, **{**kwargs, "need_weights": True})
        maps.append(weights.detach())
        return out, weights
    attn.forward = forward
    return maps

model = Net().to(device)
opt = torch.optim.AdamW(model.parameters(), lr=3e-3)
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
model.eval()
maps = capture_maps(model.attn)
with torch.no_grad():
    val = F.cross_entropy(model(x_val), y_val).item()
print("RESULT " + json.dumps({"train": float(np.mean(losses[-32:])), "val": val, "peak": float(maps[-1].cpu().numpy().max(-1).mean())}))
