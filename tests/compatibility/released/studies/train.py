import torch
from torch import nn

torch.manual_seed(0)
net = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 1))
optimizer = torch.optim.AdamW(net.parameters(), lr=0.005)
for step in range(40):
    x = torch.randn(16, 16)
    loss = (net(x)[:, 0] - x[:, 0]).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
