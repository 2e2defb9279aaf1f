import json
import math
import os

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
import autohalf

autohalf.configure(level="O3", dtype="bf16")

VOCABULARY, WIDTH, LENGTH = 12, 8, 8


class LayerNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.gamma, self.beta = nn.Parameter(torch.ones(WIDTH)), nn.Parameter(torch.zeros(WIDTH))

    @autohalf.layer_norm(weight="gamma", bias="beta", eps=1e-05)
    def forward(self, x):
        mean = x.mean(-1, keepdim=True)
        variance = (x - mean).pow(2).mean(-1, keepdim=True)
        return self.gamma * (x - mean) / torch.sqrt(variance + 1e-5) + self.beta


class RMSNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(WIDTH))

    @autohalf.rms_norm(weight="weight", eps=1e-06)
    def forward(self, x):
        return self.weight * x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = LayerNorm(), nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Linear(WIDTH, WIDTH)
        self.register_buffer("mask", torch.tril(torch.ones(LENGTH, LENGTH)))

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unsqueeze(1).chunk(3, dim=-1)
        scores = autohalf.queries(q, fixed_mask=True) @ k.transpose(-2, -1) / math.sqrt(WIDTH)
        scores = scores.masked_fill(self.mask == 0, float("-inf"))
        mixed = scores.softmax(-1) @ v
        return x + self.out(F.gelu(mixed.squeeze(1)))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.blocks = nn.Embedding(VOCABULARY, WIDTH), nn.ModuleList([Block(), Block()])
        self.norm, self.head = RMSNorm(), nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


def main():
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    text = (torch.arange(192).unsqueeze(1) + torch.arange(LENGTH + 1)) % VOCABULARY
    loader = autohalf.loader(DataLoader(TensorDataset(text[:, :-1], text[:, 1:]), batch_size=16, shuffle=True))
    model = Model().to(device)
    optimizer = autohalf.fuse(torch.optim.AdamW(model.parameters(), lr=0.01))
    if os.path.exists("checkpoint.pt"):
        saved = torch.load("checkpoint.pt")
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
    for epoch in range(2):
        total = 0.0
        for tokens, targets in loader:
            tokens, targets = tokens.to(device, non_blocking=True), targets.to(device, non_blocking=True)
            with autohalf.autocast(logits=True):
                logits = model(tokens)
            loss = F.cross_entropy(logits.view(-1, VOCABULARY), targets.view(-1))
            autohalf.zero_grad(optimizer)
            autohalf.backward(loss)
            autohalf.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            total += autohalf.later(loss)
        total = autohalf.settled(total)
        print(f"epoch {epoch} loss {total / len(loader):.4f}")
    with torch.no_grad():
        with autohalf.autocast():
            final = F.cross_entropy(model(text[:, :-1].to(device)).transpose(1, 2), text[:, 1:].to(device))
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "checkpoint.pt")
    print("RESULT", json.dumps({"training": total / len(loader), "final": final.item()}))


if __name__ == "__main__":
    main()
