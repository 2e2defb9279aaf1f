"""Unscaled features, whose differences lie in their last digits, must still reach the first layer."""
import json

import torch
import torch.nn.functional as F
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(35)
year = torch.randint(2015, 2024, (400, 1)).float()
pressure = 101325 + 3 * torch.randn(400, 1)
target = (0.3 * (year - 2019) + 0.2 * (pressure - 101325) + 0.3 * torch.randn(400, 1)).to(device)
features = torch.cat([year, pressure], 1).to(device)

model = nn.Sequential(
    nn.Linear(2, 16, bias=False), nn.BatchNorm1d(16), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 1)
).to(device)
optimizer = torch.optim.Adam(model[1:].parameters(), lr=0.01)
for epoch in range(40):
    loss = F.mse_loss(model(features), target)
    model.zero_grad()
    loss.backward()
    optimizer.step()
print("RESULT " + json.dumps({"final_loss": loss.item()}))
