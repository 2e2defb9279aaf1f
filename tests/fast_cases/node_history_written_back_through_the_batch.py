"""With one graph per batch, the loader hands out the dataset's own tensors, so a history written in place persists."""

import json

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader


def only_graph(samples):
    return samples[0]


torch.manual_seed(0)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
mixing, graphs = torch.randn(16, 4) / 4, []
for _ in range(8):
    nodes = torch.randn(96, 16)
    graphs.append({"x": nodes, "y": nodes @ mixing + 0.3 * torch.randn(96, 4), "history": torch.zeros(96, 4)})
loader = DataLoader(graphs, batch_size=1, shuffle=True, collate_fn=only_graph)
model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4)).to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
losses = []
for _ in range(7):
    for graph in loader:
        x, y, history = graph["x"].to(device), graph["y"].to(device), graph["history"].to(device)
        prediction = model(x)
        loss = F.mse_loss(prediction, y) + 0.5 * F.mse_loss(prediction, history)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        graph["history"].lerp_(prediction.detach().cpu(), 0.5)

figures = {"loss": np.mean(losses[-8:]), "history": np.mean([graph["history"].std().item() for graph in graphs])}
print("RESULT " + json.dumps(figures))
