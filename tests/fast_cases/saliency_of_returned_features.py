"""The gradient of a class score with respect to features that the model also returns must exist, as in Grad-CAM."""

import json

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(16, 32), nn.Linear(32, 4)

    def forward(self, x):
        features = self.body(x).tanh()
        return self.head(features), features


torch.manual_seed(0)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
model = Net().to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
mixing, losses, saliencies = torch.randn(16, 4), [], []
for step in range(50):
    batch = torch.randn(128, 16)
    x, y = batch.to(device), (batch @ mixing).to(device)
    labels = y.argmax(1)
    logits, features = model(x)
    if step % 10 == 9:
        score = logits.gather(1, labels[:, None]).sum()
        (weights,) = torch.autograd.grad(score, features, retain_graph=True)
        saliencies.append((weights * features).relu().sum(1).mean().item())
    loss = F.cross_entropy(logits, labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())

figures = {"loss": np.mean(losses[-10:]), "saliency": np.mean(saliencies)}
print("RESULT " + json.dumps(figures))
