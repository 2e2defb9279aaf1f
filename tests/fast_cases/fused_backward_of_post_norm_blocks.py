"""Under SGD, a bias or a norm whose gradient was summed wrongly moves by another distance."""
import json

import torch
import torch.nn as nn
import torch.nn.functional as F

device = "cuda" if torch.cuda.is_available() else "cpu"
WIDTH, BATCH, LENGTH = (256, 32, 128) if device == "cuda" else (32, 4, 8)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH))
        self.first_norm, self.second_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)

    def forward(self, x):
        heads = (part.unflatten(-1, (4, -1)).transpose(1, 2) for part in self.qkv(x).split(WIDTH, -1))
        x = self.first_norm(x + self.out(F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)))
        return self.second_norm(x + self.mlp(x))


def train():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(16, WIDTH), Block(), Block(), nn.Linear(WIDTH, 16)).to(device)
    first, losses, norms = {name: weight.detach().clone() for name, weight in model.named_parameters()}, [], []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    for step in range(18):
        tokens = torch.randint(16, (BATCH, LENGTH)).to(device)
        loss = F.cross_entropy(model(tokens).flatten(0, 1), (tokens * 3 % 7).flatten())
        optimizer.zero_grad()
        loss.backward()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 1.0))
        optimizer.step()
        losses.append(loss.item())
    moved = {"norms": 0.0, "biases": 0.0, "matrices": 0.0}
    for name, weight in model.named_parameters():
        kind = "biases" if name.endswith("bias") else "norms" if weight.dim() == 1 else "matrices"
        moved[kind] += (weight.detach() - first[name]).square().sum().item()
    moved = {kind: total**0.5 for kind, total in moved.items()}
    print("RESULT " + json.dumps({"late": sum(losses[-6:]) / 6, "norm": torch.stack(norms).mean().item(), **moved}))


train()
