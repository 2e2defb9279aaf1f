"""A KL term that forward hangs on its output tensor as an attribute must still be there in the loop."""

import json

import torch
import torch.nn.functional as F
from torch import nn


class Bottleneck(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode = nn.Sequential(nn.Linear(12, 48), nn.ReLU(), nn.Linear(48, 16))
        self.classify = nn.Linear(8, 3)

    def forward(self, x, noise):
        mean, log_var = self.encode(x).chunk(2, dim=1)
        logits = self.classify(mean + noise * (0.5 * log_var).exp())
        logits.kl = 0.5 * (mean.square() + log_var.exp() - 1 - log_var).sum(1).mean()
        return logits


def objective(output, labels):
    return F.cross_entropy(output, labels) + 0.1 * getattr(output, "kl", 0.0)


torch.manual_seed(24)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
model = Bottleneck().to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
losses = []
for _ in range(60):
    x, noise = torch.randn(256, 12).to(device), torch.randn(256, 8).to(device)
    loss = objective(model(x, noise), x[:, :3].argmax(1))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
print("RESULT " + json.dumps({"mean_loss": sum(losses) / 60, "late_loss": sum(losses[-15:]) / 15}))
