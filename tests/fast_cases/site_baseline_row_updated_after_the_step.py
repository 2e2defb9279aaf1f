"""A row of a table, taken between the model and the loss and then moved in place, must move in the table."""
import json

import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(4)
device = "cuda" if torch.cuda.is_available() else "cpu"


def train(model, steps):
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    offsets = torch.tensor([[2.0, -1.0], [-2.0, 0.5], [0.0, 3.0]]).to(device)
    baselines = torch.zeros(3, 2, device=device)
    rule = torch.randn(6, 2).to(device) / 2
    losses, sizes = [], []
    for step in range(steps):
        site = step % 3
        x = torch.randn(128, 6).to(device)
        y = torch.tanh(x @ rule) + offsets[site] + 0.3 * torch.randn(128, 2).to(device)
        prediction = model(x)
        baseline = baselines[site]
        loss = F.mse_loss(prediction + baseline, y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        baseline.lerp_(y.mean(0), 0.1)
        losses.append(loss.item())
        sizes.append(baselines.norm().item())
    return losses, sizes


model = nn.Sequential(
    nn.Linear(6, 32),
    nn.SiLU(),
    nn.Linear(32, 32),
    nn.SiLU(),
    nn.Linear(32, 2),
).to(device)
losses, sizes = train(model, 120)
figures = {
    "loss": sum(losses[-20:]) / 20,
    "baselines": sum(sizes[-20:]) / 20,
}
print("RESULT " + json.dumps(figures))
