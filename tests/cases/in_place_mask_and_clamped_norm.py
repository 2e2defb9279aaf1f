"""An in-place fill with -1e30, an additive mask added in place and a norm clamped at 1e-12 must stay finite."""
import json

import torch
import torch.nn.functional as F
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"


class Pooler(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(15, 12, padding_idx=0)
        self.key = nn.Linear(12, 12, bias=False)
        self.score = nn.Linear(12, 2)
        self.out = nn.Linear(24, 2)

    def forward(self, tokens):
        h = self.key(self.embed(tokens))
        h = h / h.abs().max(-1, keepdim=True).values.clamp(min=1e-12)
        first, second = (s.clone() for s in self.score(h).unbind(-1))
        first.masked_fill_(tokens == 0, -1e30)
        second += (tokens == 0).float() * torch.finfo(torch.float32).min
        pooled = [torch.einsum("bt,btd->bd", s.softmax(-1), h * (tokens != 0)[..., None]) for s in (first, second)]
        return self.out(torch.cat(pooled, -1))


torch.manual_seed(32)
tokens = torch.randint(1, 15, (256, 7)) * (torch.arange(7) < torch.randint(0, 8, (256, 1)))
labels = (((tokens > 7).sum(1) > 1) ^ (torch.rand(256) < 0.1)).long().to(device)
tokens = tokens.to(device)
model = Pooler().to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
for _ in range(30):
    loss = F.cross_entropy(model(tokens), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print("RESULT " + json.dumps({"final_loss": loss.item()}))
