"""A chunk that is encoded again from a saved random state, as GradCache does, must get the same dropout masks."""

import json

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


def random_state():
    return torch.cuda.get_rng_state() if device.type == "cuda" else torch.get_rng_state()


def restore(state):
    torch.cuda.set_rng_state(state) if device.type == "cuda" else torch.set_rng_state(state)


torch.manual_seed(0)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
encoder = nn.Sequential(nn.Linear(16, 96), nn.LayerNorm(96), nn.Dropout(0.3), nn.GELU(), nn.Linear(96, 16)).to(device)
optimizer = torch.optim.Adam(encoder.parameters(), lr=1e-3)
labels, losses, agreements = torch.arange(256, device=device), [], []
for _ in range(40):
    anchors = torch.randn(256, 16, device=device)
    chunks, states, cached = [anchors, anchors + 0.5 * torch.randn_like(anchors)], [], []
    for chunk in chunks:
        states.append(random_state())
        with torch.no_grad():
            cached.append(encoder(chunk).requires_grad_())
    loss = F.cross_entropy(F.normalize(cached[0]) @ F.normalize(cached[1]).t() / 0.5, labels)
    optimizer.zero_grad()
    loss.backward()
    for chunk, state, first in zip(chunks, states, cached, strict=True):
        restore(state)
        again = encoder(chunk)
        surrogate = (again * first.grad).sum()
        surrogate.backward()
        agreements.append(F.cosine_similarity(again.detach(), first.detach()).mean().item())
    optimizer.step()
    losses.append(loss.item())

figures = {"agreement": np.mean(agreements), "loss": np.mean(losses[-15:])}
print("RESULT " + json.dumps(figures))
