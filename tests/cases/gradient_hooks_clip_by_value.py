"""Hooks that clamp gradients, on weights and on an activation, must see them at their true size."""
import json

import torch
import torch.nn.functional as F
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(38)
x = torch.randn(128, 6).to(device)
y = (3 * x[:, :1] + 0.5 * torch.randn(128, 1).to(device))
body = nn.Sequential(nn.Linear(6, 16), nn.Tanh()).to(device)
head = nn.Linear(16, 1).to(device)
weights = [*body.parameters(), *head.parameters()]
for p in weights:
    p.register_hook(lambda g: g.clamp(-0.3, 0.3))
sgd = torch.optim.SGD(weights, lr=0.05)

for step in range(30):
    hidden = body(x)
    hidden.register_hook(lambda g: g.clamp(-0.01, 0.01))
    hidden.retain_grad()
    loss = F.mse_loss(head(hidden), y)
    sgd.zero_grad(set_to_none=False)
    loss.backward()
    sgd.step()
print("RESULT " + json.dumps({"final_loss": loss.item(), "hidden_grad": 100 * hidden.grad.norm().item()}))
