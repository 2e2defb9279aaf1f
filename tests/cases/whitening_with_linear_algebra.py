"""Cholesky, triangular solves, determinants and quantiles of activations must still run."""
import json

import torch
import torch.nn.functional as F
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"


class Whitened(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode = nn.Linear(8, 4)
        self.decode = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 3))

    def forward(self, x):
        z = self.encode(x)
        z = z - torch.quantile(z, 0.5, dim=0)
        cov = z.T @ z / len(z) + 0.1 * torch.eye(4, device=z.device, dtype=z.dtype)
        white = torch.linalg.solve_triangular(torch.linalg.cholesky(cov), z.T, upper=False).T
        return {"logits": self.decode(white), "volume": torch.logdet(cov), "spread": torch.cdist(z, z).mean()}


torch.manual_seed(36)
x = torch.randn(200, 8)
y = (x[:, :3] + 0.7 * torch.randn(200, 3)).argmax(1).to(device)
x = x.to(device)
net = Whitened().to(device)
opt = torch.optim.RMSprop(net.parameters(), lr=3e-3)
for i in range(25):
    out = net(x)
    terms = [F.cross_entropy(out["logits"], y), 0.01 * out["volume"] ** 2]
    opt.zero_grad()
    sum(terms).backward()
    opt.step()
print("RESULT " + json.dumps({"final_loss": terms[0].item(), "spread": out["spread"].item()}))
