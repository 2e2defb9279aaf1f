"""A memory that forward updates slot by slot must have counted exactly the samples that it was shown."""

import json

import torch
import torch.nn.functional as F
from torch import nn


class SlotMemory(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode, self.head = nn.Linear(12, 32), nn.Linear(32, 3)
        self.register_buffer("keys", F.normalize(torch.randn(2048, 32)))
        self.register_buffer("hits", torch.zeros(2048))

    def forward(self, x):
        features = self.encode(x)
        for slot in (features.detach() @ self.keys.t()).argmax(1).tolist():
            self.hits[slot] += 1
        return self.head(features.relu())


torch.manual_seed(27)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
model = SlotMemory().to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
losses, shown = [], 0
for _ in range(40):
    x = torch.randn(128, 12).to(device)
    loss = F.cross_entropy(model(x), x[:, :3].argmax(1))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
    shown += len(x)
print("RESULT " + json.dumps({"mean_loss": sum(losses) / 40, "counted_but_not_shown": model.hits.sum().item() - shown}))
