"""InstanceNorm's running statistics must be updated once for each pass, and be used in evaluation."""
import json

import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"

waves = torch.randn(320, 2, 24, device=device).cumsum(-1) * 0.5 + 1
noisy = waves + 0.5 * torch.randn_like(waves)
model = nn.Sequential(
    nn.Conv1d(2, 12, 3, padding=1),
    nn.InstanceNorm1d(12, affine=True, track_running_stats=True, momentum=0.005),
    nn.PReLU(12),
    nn.Conv1d(12, 12, 3, padding=1, padding_mode="reflect"),
    nn.InstanceNorm1d(12, track_running_stats=True, momentum=0.005),
    nn.PReLU(),
    nn.Conv1d(12, 2, 1),
).to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
losses = []
for step in range(90):
    index = torch.randint(0, 256, (16,))
    loss = F.smooth_l1_loss(noisy[index] - model(noisy[index]), waves[index])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
with torch.no_grad():
    for chunk in noisy[256:].split(2):
        model(chunk)
model.eval()
with torch.no_grad():
    error = F.mse_loss(noisy[256:] - model(noisy[256:]), waves[256:]).item()
figures = {
    "loss": sum(losses[-20:]) / 20,
    "error": error,
    "mean": model[1].running_mean.abs().mean().item(),
    "variance": model[4].running_var.mean().item(),
}
print("RESULT " + json.dumps(figures))
