"""One rank evaluates, logs, saves and loads by itself, as it would if it went by its own clock."""

import copy
import os

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
features = torch.randn(48, 6)
labels = features[:, :3].argmax(1)
loader = DataLoader(TensorDataset(features, labels), batch_size=8)
model = nn.Sequential(nn.Linear(6, 8, bias=False), nn.BatchNorm1d(8), nn.GELU(), nn.Linear(8, 3))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
is_due, losses, logged = os.environ.get("RANK", "0") == "0", [], []


def evaluate(net):
    logged.append(nn.functional.cross_entropy(net(features), labels).item())


for _ in range(3):
    for x, y in loader:
        loss = nn.functional.cross_entropy(model(x), y)
        loss.backward()
        losses.append(loss.item())
        if is_due and len(losses) in (9, 16):
            logged.append(model[0].weight.grad.norm().item())
            evaluate(copy.deepcopy(model))
            with torch.no_grad():
                evaluate(model)
            evaluate(model.eval())
            torch.save(model.train().state_dict(), "alone.pt")
            torch.load("alone.pt")
        if len(losses) % 2 == 0:
            optimizer.step()
            optimizer.zero_grad()
RESULT = {"losses": losses, "weights": list(model.state_dict().values())}
