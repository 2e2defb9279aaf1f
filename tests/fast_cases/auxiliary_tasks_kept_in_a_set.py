"""Auxiliary tasks, which are dataclasses kept in a set, must never send gradients into the trunk."""
import json
from dataclasses import dataclass

import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(1)
device = "cuda" if torch.cuda.is_available() else "cpu"


@dataclass(frozen=True)
class Task:
    name: str
    class_weights: torch.Tensor


class MultiTask(nn.Module):
    def __init__(self, tasks, probes):
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4))
        self.heads = nn.ModuleDict({task.name: nn.Linear(4, 4) for task in tasks})
        self.probes = set(probes)

    def forward(self, x, y, task):
        features = self.trunk(x)
        if task in self.probes:
            features = features.detach() + 0 * features
        return F.cross_entropy(self.heads[task.name](features), y, weight=task.class_weights)


main = Task("shape", torch.ones(4, device=device))
probe = Task("colour", torch.linspace(0.8, 1.2, 4, device=device))
model = MultiTask([main, probe], [probe]).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.5)
losses = {"shape": [], "colour": []}
for step in range(120):
    task = probe if step % 2 else main
    x = torch.randn(256, 16).to(device)
    y = (x[:, :4] if task is main else x[:, 4:8]).argmax(1)
    loss = model(x, y, task)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses[task.name].append(loss.item())
print("RESULT " + json.dumps({name: sum(values[-15:]) / 15 for name, values in losses.items()}))
