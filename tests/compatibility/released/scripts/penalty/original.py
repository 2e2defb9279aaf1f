import json

import torch
from torch import nn

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
net = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1)).to(device)
optimizer = torch.optim.SGD(net.parameters(), lr=0.02, momentum=0.5)
for step in range(20):
    x = torch.randn(32, 8).to(device).requires_grad_()
    prediction = net(x)[:, 0]
    error = (prediction - x.detach()[:, 0]).square().mean()
    (slope,) = torch.autograd.grad(prediction.sum(), x, create_graph=True)
    penalty = slope.square().sum(1).mean()
    optimizer.zero_grad()
    torch.autograd.backward([error, penalty])
    optimizer.step()
print("RESULT", json.dumps({"error": error.item(), "penalty": penalty.item()}))
