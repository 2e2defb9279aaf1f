"""A few site vectors that are gathered for thousands of rows must receive the sum of all those rows' gradients."""

import json

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


class Hierarchical(nn.Module):
    def __init__(self):
        super().__init__()
        self.site, self.patient = nn.Linear(6, 4), nn.Linear(8, 4, bias=False)

    def forward(self, site_features, site_of_row, x):
        return self.site(site_features).index_select(0, site_of_row) + self.patient(x)


torch.manual_seed(0)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
site_features, effects, slopes = torch.randn(3, 6).to(device), 3 + torch.randn(3, 4), torch.randn(8, 4) / 6
model = Hierarchical().to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
losses = []
for _ in range(40):
    sites, covariates = torch.randint(3, (16384,)), torch.randn(16384, 8)
    y = (effects[sites] + covariates @ slopes + 0.3 * torch.randn(16384, 4)).to(device)
    sites, x = sites.to(device), covariates.to(device)
    loss = F.mse_loss(model(site_features, sites, x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())

figures = {"loss": np.mean(losses[-10:]), "site_bias": model.site.bias.norm().item()}
print("RESULT " + json.dumps(figures))
