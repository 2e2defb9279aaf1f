"""Weights that only one rank uses or that none does, a plain tensor that is trained, and gradients that are kept."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.spare = nn.Linear(6, 8), nn.Linear(8, 8)
        self.heads = nn.ModuleList(nn.Linear(8, 1) for _ in range(4))

    def forward(self, x, kinds):
        x = self.stem(x).tanh()
        return torch.cat([self.heads[kind](row) for row, kind in zip(x, kinds.tolist(), strict=True)])


torch.manual_seed(0)
features = torch.randn(24, 6)
loader = DataLoader(TensorDataset(features, torch.randint(4, (24,)), features[:, 0]), batch_size=4, shuffle=True)
model, offset = Experts(), torch.zeros(1, requires_grad=True)
optimizer = torch.optim.SGD([*model.parameters(), offset], lr=0.05, momentum=0.9, weight_decay=0.1)
losses, kept = [], []
for _ in range(2):
    for x, kinds, y in loader:
        x.requires_grad_()
        loss = (model(x, kinds) + offset - y).square().mean()
        loss.backward()
        losses.append(loss.item())
        if len(losses) % 2 == 0:
            kept += [model.stem.weight.grad]
            optimizer.step()
            optimizer.zero_grad()
RESULT = {"losses": losses, "kept": kept, "weights": [*model.state_dict().values(), offset]}
