"""Positions that are cast to the activation's type and multiplied by frequencies in a product must stay exact."""
import json

import torch
import torch.nn.functional as F
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"


class Periodic(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("inv_freq", torch.tensor([1.0, 0.37, 0.11]))
        self.lift = nn.Linear(2, 6)
        self.mix = nn.Sequential(nn.Linear(18, 16), nn.Tanh(), nn.Linear(16, 1))

    def forward(self, x, offset):
        h = self.lift(x)
        counted = torch.arange(offset, offset + len(x), dtype=h.dtype, device=h.device)
        given = torch.arange(offset, offset + len(x), device=h.device).type_as(h)
        first = torch.einsum("i,j->ij", counted, self.inv_freq.to(h.dtype))
        second = given[:, None] @ self.inv_freq[None]
        return self.mix(torch.cat([h, first.sin(), first.cos(), second.sin(), second.cos()], 1)).squeeze(1)


torch.manual_seed(34)
t = torch.arange(6000, 6300.0)
x = torch.randn(300, 2).to(device)
y = (t.sin() + 0.5 * (0.37 * t).cos() + 0.3 * torch.randn(300)).to(device)
model = Periodic().to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
for step in range(40):
    optimizer.zero_grad()
    F.mse_loss(model(x, 6000), y).backward()
    optimizer.step()
print("RESULT " + json.dumps({"final_loss": F.mse_loss(model(x, 6000), y).item()}))
