"""Padded targets, two losses inside the model, accumulation with a remainder, clipping, and a last batch of one."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(16), nn.Linear(16, 32), nn.Linear(32, 16)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.blocks = nn.Embedding(12, 16), nn.ModuleList([Block(), Block()])
        self.tags, self.topic = nn.Linear(16, 5), nn.Linear(16, 3)

    def forward(self, tokens, tags, topics):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        of_tags = F.cross_entropy(self.tags(x).flatten(0, 1), tags.flatten(), label_smoothing=0.1)
        return of_tags + 0.5 * F.cross_entropy(self.topic(x.mean(1)), topics)


torch.manual_seed(0)
tokens = torch.randint(12, (41, 8))
tags = (tokens % 5).masked_fill(torch.arange(8) >= torch.randint(1, 9, (41, 1)), -100)
tags[:2] = -100
loader = DataLoader(TensorDataset(tokens, tags, tokens[:, 0] % 3), batch_size=4)
model = Tagger()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3)
schedule = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.7)
losses, norms = [], []
for _ in range(2):
    for number, batch in enumerate(loader):
        loss = model(*batch)
        loss /= 3
        loss.backward()
        losses.append(loss.item())
        if number % 3 == 2 or number == len(loader) - 1:
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.5).item())
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
RESULT = {"losses": losses, "norms": norms, "weights": list(model.state_dict().values())}
