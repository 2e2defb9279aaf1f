"""The dict of terms that forward keeps and returns must be one dict, so that a term which the loop adds enters the total."""
import json

import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(28)
device = "cuda" if torch.cuda.is_available() else "cpu"


class AutoEncoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(10, 32), nn.GELU(), nn.Linear(32, 4))
        self.decoder = nn.Sequential(nn.Linear(4, 32), nn.GELU(), nn.Linear(32, 10))
        self.terms = {}

    def forward(self, x):
        code = self.encoder(x)
        self.terms = {"reconstruction": F.mse_loss(self.decoder(code), x), "size": 0.01 * code.pow(2).mean()}
        return code, self.terms

    def total(self):
        return sum(self.terms.values())


model = AutoEncoder().to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
mixing = torch.randn(4, 10).to(device) / 2
losses, alignments = [], []
for step in range(100):
    factors = torch.randn(96, 4).to(device)
    x = factors @ mixing + 0.3 * torch.randn(96, 10).to(device)
    code, terms = model(x)
    terms["alignment"] = F.mse_loss(code, factors)
    loss = model.total() + 0 * code.mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
    alignments.append(terms["alignment"].item())
figures = {
    "loss": sum(losses[-20:]) / 20,
    "alignment": sum(alignments[-20:]) / 20,
}
print("RESULT " + json.dumps(figures))
