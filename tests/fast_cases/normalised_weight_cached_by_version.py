"""An evaluation cache that is keyed by the weight's version counter must be renewed after optimizer steps."""

import json

import torch
import torch.nn.functional as F
from torch import nn


class CosineHead(nn.Module):
    def __init__(self, features, classes):
        super().__init__()
        self.weight = nn.Parameter(0.1 * torch.randn(classes, features))
        self.cached, self.cached_version = None, None

    def forward(self, x):
        if self.training:
            return 4 * F.linear(F.normalize(x), F.normalize(self.weight))
        if self.cached_version != self.weight._version:
            self.cached, self.cached_version = F.normalize(self.weight.detach()), self.weight._version
        return 4 * F.linear(F.normalize(x), self.cached)


torch.manual_seed(9)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
model = nn.Sequential(nn.Linear(12, 24), nn.ReLU(), CosineHead(24, 4)).to(device)
groups = [{"params": model[0].parameters(), "lr": 0.02}, {"params": model[2].parameters()}]
optimizer = torch.optim.SGD(groups, lr=0.02, momentum=0.9)
held_out = torch.randn(1024, 12).to(device)
scores = []
for step in range(61):
    x = torch.randn(128, 12).to(device)
    loss = F.cross_entropy(model(x), x[:, :4].argmax(1))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 20 == 0:
        model.eval()
        with torch.no_grad():
            scores.append(F.cross_entropy(model(held_out), held_out[:, :4].argmax(1)).item())
        model.train()
print(
    "RESULT "
    + json.dumps({"first_validation": scores[0], "second_validation": scores[1], "last_validation": scores[-1]})
)
