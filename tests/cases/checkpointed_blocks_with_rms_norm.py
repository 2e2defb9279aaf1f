"""Blocks that are recomputed during backward, in both of torch's ways, must give the gradients of the first pass."""
import json

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

device = "cuda" if torch.cuda.is_available() else "cpu"


class RMSNorm(nn.Module):
    def __init__(self, dim, eps=1e-6):
        super().__init__()
        self.eps = eps
        self.scale = nn.Parameter(torch.ones(dim))

    def _norm(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps)

    def forward(self, x):
        return self._norm(x.float()).type_as(x) * self.scale


class Tower(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(20, 16)
        self.blocks = nn.ModuleList(
            nn.Sequential(RMSNorm(16), nn.Linear(16, 32), nn.Sigmoid(), nn.Linear(32, 16)) for _ in range(2)
        )
        self.head = nn.Linear(16, 20)

    def forward(self, tokens):
        h = self.embed(tokens)
        for number, block in enumerate(self.blocks):
            h = h + checkpoint(block, h, use_reentrant=bool(number))
        return self.head(h)


torch.manual_seed(39)
tokens = torch.randint(20, (400,))
following = torch.where(torch.rand(400) < 0.3, torch.randint(20, (400,)), (3 * tokens + 1) % 20).to(device)
tower = Tower().to(device)
optimizer = torch.optim.SGD(tower.parameters(), lr=0.2, momentum=0.5, nesterov=True)
for step in range(25):
    optimizer.zero_grad()
    loss = F.cross_entropy(tower(tokens.to(device)), following)
    loss.backward()
    optimizer.step()
moved = sum((block[0].scale - 1).norm().item() for block in tower.blocks)
print("RESULT " + json.dumps({"final_loss": loss.item(), "norm_gains_moved": 10 * moved}))
