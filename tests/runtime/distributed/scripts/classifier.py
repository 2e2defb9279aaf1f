"""Blocks, and padded targets in a loss outside the model."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(16), nn.Linear(16, 32), nn.Linear(32, 16)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


torch.manual_seed(0)
features = torch.randn(64, 16)
labels = features[:, :4].argmax(1).masked_fill(torch.rand(64) < 0.3, -100)
loader = DataLoader(TensorDataset(features, labels), batch_size=8)
model = nn.Sequential(Block(), Block(), nn.Linear(16, 4))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3)
losses = []
for _ in range(2):
    for x, y in loader:
        optimizer.zero_grad()
        logits = model(x)
        loss = F.cross_entropy(logits, y)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.item())
RESULT = {"losses": losses, "weights": list(model.state_dict().values())}
