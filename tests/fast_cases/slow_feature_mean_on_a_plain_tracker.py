"""A running mean with momentum 0.999 that a plain helper starts from its first batch must follow a drift."""

import json

import torch
import torch.nn.functional as F
from torch import nn


class RunningMean:
    def __init__(self, momentum=0.999):
        self.momentum, self.value = momentum, None

    def update(self, batch_mean):
        if self.value is None:
            self.value = batch_mean.clone()
        self.value.mul_(self.momentum).add_(batch_mean, alpha=1 - self.momentum)


class Centred(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode, self.head = nn.Sequential(nn.Linear(10, 32), nn.Softplus()), nn.Linear(32, 2)
        self.centre = RunningMean()

    def forward(self, x):
        features = self.encode(x)
        self.centre.update(features.detach().mean(0))
        return self.head(features - self.centre.value)


torch.manual_seed(23)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
model = Centred().to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
losses, centres = [], []
for step in range(100):
    x = torch.randn(256, 10).to(device) + min(1.0, step / 20)
    loss = F.mse_loss(model(x), x[:, :2])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
    centres.append(model.centre.value.clone())
print(
    "RESULT " + json.dumps({"mean_loss": sum(losses) / 100, "centre_moved": (centres[-1] - centres[0]).norm().item()})
)
