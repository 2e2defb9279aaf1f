"""Task weights that live on the keys of the model's dict must reach the loss when a second stage changes them."""

import json
from dataclasses import dataclass

import torch
from torch import nn


@dataclass(eq=False)
class Task:
    name: str
    weight: float


class Joint(nn.Module):
    def __init__(self, tasks):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(12, 32), nn.ReLU(), nn.Linear(32, len(tasks)))
        self.columns = {task: column for column, task in enumerate(tasks)}

    def forward(self, x, y):
        errors = (self.net(x) - y).square().mean(0)
        return sum(task.weight * errors[column] for task, column in self.columns.items()), errors.detach()


torch.manual_seed(26)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
depth, normals = Task("depth", 1.0), Task("normals", 0.0)
model = Joint([depth, normals]).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
history = []
for step in range(80):
    if step == 45:
        depth.weight, normals.weight = 0.3, 1.0
    x = torch.randn(256, 12).to(device)
    y = x[:, :2] + 0.3 * torch.randn(256, 2).to(device)
    loss, errors = model(x, y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    history.append(errors)
late = torch.stack(history[-15:]).mean(0).tolist()
print("RESULT " + json.dumps({"depth_error": late[0], "normals_error": late[1]}))
