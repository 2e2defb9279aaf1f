"""An image gradient from autograd.grad must still flatten with `.view`, as L2 attacks and WGAN-GP do."""

import json

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


def attack(model, images, labels, radius):
    images = images.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(F.cross_entropy(model(images), labels), images)
    lengths = gradient.view(len(images), -1).norm(dim=1).view(-1, 1, 1, 1)
    return (images + radius * gradient / (lengths + 1e-12)).detach()


torch.manual_seed(0)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
model = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.GELU(), nn.Flatten(), nn.Linear(8 * 8 * 8, 4)).to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
templates, losses = 0.15 * torch.randn(4, 3, 8, 8), []
for _ in range(40):
    classes = torch.randint(4, (64,))
    images, labels = (templates[classes] + torch.randn(64, 3, 8, 8)).to(device), classes.to(device)
    adversarial = attack(model, images, labels, 0.5)
    loss = F.cross_entropy(model(adversarial), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())

figures = {"early": np.mean(losses[:10]), "late": np.mean(losses[-10:])}
print("RESULT " + json.dumps(figures))
