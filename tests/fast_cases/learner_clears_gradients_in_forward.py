"""A learner whose forward starts by setting every `.grad` to None must not pile gradients up."""

import json

import torch
import torch.nn.functional as F
from torch import nn


class Learner(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, x, y):
        for parameter in self.net.parameters():
            parameter.grad = None  # cheaper than zero_grad, says the tuning guide
        return F.cross_entropy(self.net(x), y)


torch.manual_seed(28)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
learner = Learner(nn.Sequential(nn.Linear(12, 48), nn.ReLU(), nn.Linear(48, 4))).to(device)
optimizer = torch.optim.SGD(learner.parameters(), lr=0.05)
losses, norms = [], []
for _ in range(60):
    x = torch.randn(128, 12).to(device)
    y = x[:, :4].argmax(1)
    loss = learner(x, y)
    loss.backward()
    norms.append(nn.utils.clip_grad_norm_(learner.parameters(), 5.0).item())
    optimizer.step()
    losses.append(loss.item())
print("RESULT " + json.dumps({"late_loss": sum(losses[-20:]) / 20, "mean_norm": sum(norms) / 60}))
