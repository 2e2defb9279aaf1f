"""A distribution that forward leaves on its module, as in the Probabilistic U-Net, must hold fp32 tensors."""
import json

import torch
import torch.nn as nn
import torch.nn.functional as F
from torch.distributions import Normal, kl_divergence

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"

centres = 0.6 * torch.randn(4, 16)
all_y = torch.randint(0, 4, (768,))
all_x = centres[all_y] + torch.randn(768, 16)
train_x, train_y = all_x[:512].to(device), all_y[:512].to(device)
test_x, test_y = all_x[512:].to(device), all_y[512:].to(device)


def mlp(inputs, hidden, outputs):
    return nn.Sequential(nn.Linear(inputs, hidden), nn.GELU(), nn.Linear(hidden, outputs))


class Vae(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = mlp(16, 32, 12), mlp(6, 32, 16)

    def forward(self, x):
        mean, log_std = self.encoder(x).chunk(2, -1)
        self.posterior = Normal(mean, log_std.exp())
        return self.decoder(mean + log_std.exp() * torch.randn(mean.shape, device=x.device))


model = Vae().to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
losses = []
for step in range(100):
    index = torch.randint(0, 512, (32,))
    x, y = train_x[index], train_y[index]
    reconstruction = model(x)
    kl = kl_divergence(model.posterior, Normal(0.0, 1.0)).mean()
    loss = F.mse_loss(reconstruction, x) + 0.05 * kl
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
with torch.no_grad():
    model(test_x)
codes = model.posterior.mean.cpu().numpy()
figures = {"loss": sum(losses[-20:]) / 20, "spread": float(codes.std())}
print("RESULT " + json.dumps(figures))
