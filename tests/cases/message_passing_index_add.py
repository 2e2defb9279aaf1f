"""Thousands of messages added into a few rows must not stall, whichever scatter op adds them."""
import json

import torch
import torch.nn.functional as F
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"


class Aggregator(nn.Module):
    def __init__(self):
        super().__init__()
        self.message = nn.Linear(4, 8)
        self.read = nn.Linear(24, 1)

    def forward(self, edges, target, nodes):
        m = F.softplus(self.message(edges)) * 0.5 + torch.relu(self.message(edges))
        raw = torch.relu(self.message(edges))
        a = torch.zeros(nodes, 8, device=edges.device).index_add_(0, target, raw)
        b = raw.new_zeros(nodes, 8).scatter_add_(0, target[:, None].expand_as(raw), raw)
        c = torch.zeros(nodes, 8, dtype=m.dtype, device=m.device).index_put((target,), m, accumulate=True)
        return self.read(torch.cat([a, b, c], 1) / 1000).squeeze(1), b


torch.manual_seed(33)
target = torch.randint(8, (8000,))
level = torch.randn(8)
edges = (torch.randn(8000, 4) + 0.5 * level[target, None]).to(device)
target, level = target.to(device), (level + 0.3 * torch.randn(8)).to(device)
net = Aggregator().to(device)
opt = torch.optim.SGD(net.parameters(), lr=0.01)
for step in range(20):
    prediction, sums = net(edges, target, 8)
    loss = F.mse_loss(prediction, level)
    opt.zero_grad()
    loss.backward()
    opt.step()
print("RESULT " + json.dumps({"final_loss": loss.item(), "mean_sum": sums.mean().item()}))
