"""Activations that forward appends to the caller's defaultdict must be fp32, as in a plain dict."""
import json

import torch
import torch.nn as nn
import torch.nn.functional as F
from collections import defaultdict

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"

centres = 0.6 * torch.randn(4, 16)
all_y = torch.randint(0, 4, (768,))
all_x = centres[all_y] + torch.randn(768, 16)
train_x, train_y = all_x[:512].to(device), all_y[:512].to(device)
test_x, test_y = all_x[512:].to(device), all_y[512:].to(device)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(16, 32), nn.Linear(32, 32)])
        self.head = nn.Linear(32, 4)

    def forward(self, x, trace=None):
        for i, layer in enumerate(self.layers):
            x = F.relu(layer(x))
            if trace is not None:
                trace[f"layer{i}"].append(x.detach())
        return self.head(x)


model = Net().to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
losses = []
for step in range(90):
    index = torch.randint(0, 512, (32,))
    x, y = train_x[index], train_y[index]
    loss = F.cross_entropy(model(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
trace = defaultdict(list)
with torch.no_grad():
    for chunk in test_x.split(16):
        model(chunk, trace)
figures = {name: float(torch.cat(parts).cpu().numpy().std()) for name, parts in trace.items()}
figures["loss"] = sum(losses[-20:]) / 20
print("RESULT " + json.dumps(figures))
