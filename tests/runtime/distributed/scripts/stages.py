"""A model for each fold, a backbone that thaws, reentrant checkpointing from the second epoch, and a change of dtype."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head, self.recomputes = nn.LazyLinear(8), nn.Linear(8, 3), False
        self.body = nn.Sequential(nn.Linear(8, 8, bias=False), nn.BatchNorm1d(8), nn.GELU())

    def forward(self, x):
        x = self.stem(x)
        return self.head(checkpoint(self.body, x, use_reentrant=True) if self.recomputes else self.body(x))


torch.manual_seed(0)
features = torch.randn(36, 6)
loader = DataLoader(TensorDataset(features, features[:, :3].argmax(1)), batch_size=9, shuffle=True)
criterion, losses, weights = nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 4.0])), [], []
for _ in range(2):
    model = Net()
    model.body.requires_grad_(False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for epoch in range(3):
        model.recomputes = epoch == 1
        for x, y in loader:
            optimizer.zero_grad(set_to_none=False)
            loss = criterion(model(x), y)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        model.body.requires_grad_(True)
        model.to(float).float()  # as a move to the CPU and back, it gives the weights new autograd nodes
    weights += model.state_dict().values()
RESULT = {"losses": losses, "weights": weights}
