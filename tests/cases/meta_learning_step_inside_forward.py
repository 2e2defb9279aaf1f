"""A module that takes inner gradients and its own optimizer step inside forward must still adapt and learn."""
import json

import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import grad as derivative

device = "cuda" if torch.cuda.is_available() else "cpu"


class Meta(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Linear(2, 16), nn.Tanh())
        self.head = nn.Parameter(0.1 * torch.randn(1, 16))
        self.optimizer = torch.optim.SGD(self.parameters(), lr=0.05)

    def forward(self, support, support_y, query, query_y):
        inner = F.mse_loss(F.linear(self.features(support), self.head), support_y)
        (slope,) = derivative(inner, self.head, create_graph=True)
        outer = F.mse_loss(F.linear(self.features(query), self.head - 0.2 * slope), query_y)
        self.optimizer.zero_grad()
        outer.backward()
        self.optimizer.step()
        return outer.item()


torch.manual_seed(41)
meta = Meta().to(device)
history = []
for task in range(40):
    x = torch.randn(64, 2)
    y = (x @ (torch.tensor([[1.0], [-0.5]]) + 0.4 * torch.randn(2, 1)) + 0.2 * torch.randn(64, 1)).to(device)
    x = x.to(device)
    history.append(meta(x[:32], y[:32], x[32:], y[32:]))
print("RESULT " + json.dumps({"early": sum(history[:10]) / 10, "late": sum(history[-10:]) / 10}))
