"""A graph network sums its layers' joined states over the nodes, which looks like the gradient of a merged bias."""
import json

import torch
import torch.nn as nn
import torch.nn.functional as F

device = "cuda" if torch.cuda.is_available() else "cpu"
WIDTH, NODES = (256, 4096) if device == "cuda" else (32, 24)


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(2))
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2))
        self.head = nn.Linear(3 * WIDTH, 1)

    def forward(self, x):
        states = [x]
        for norm, layer in zip(self.norms, self.layers):
            x = x + F.gelu(layer(norm(x + x.roll(1, 0))), approximate="tanh")
            states.append(x)
        return self.head(torch.cat(states, -1).sum(0) / NODES)


def train():
    torch.manual_seed(0)
    model = Network().to(device)
    first, losses, norms = {name: weight.detach().clone() for name, weight in model.named_parameters()}, [], []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.002, momentum=0.5)
    for step in range(18):
        loss = (model(torch.randn(NODES, WIDTH).to(device)) - 5).square().mean()
        optimizer.zero_grad()
        loss.backward()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 10.0))
        optimizer.step()
        losses.append(loss.item())
    moved = {"norms": 0.0, "biases": 0.0, "matrices": 0.0}
    for name, weight in model.named_parameters():
        kind = "biases" if name.endswith("bias") else "norms" if weight.dim() == 1 else "matrices"
        moved[kind] += (weight.detach() - first[name]).square().sum().item()
    moved = {kind: total**0.5 for kind, total in moved.items()}
    print("RESULT " + json.dumps({"late": sum(losses[-6:]) / 6, "norm": torch.stack(norms).mean().item(), **moved}))


train()
