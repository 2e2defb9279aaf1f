import json

import torch
from torch import nn

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
net = nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.GELU(), nn.Linear(16, 4)).to(device)
optimizer = torch.optim.AdamW(net.parameters(), lr=0.01, weight_decay=0.0)
for step in range(20):
    x = torch.randn(32, 8).to(device)
    loss = (net(x) - x[:, :4]).square().mean()
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(net.parameters(), 0.5)
    optimizer.step()
print("RESULT", json.dumps({"loss": loss.item()}))
