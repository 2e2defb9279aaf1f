"""States that forward writes into a dict of 400 patients must be usable by a probe outside the model."""
import json

import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"

centres = 0.6 * torch.randn(4, 16)
all_y = torch.randint(0, 4, (768,))
all_x = centres[all_y] + torch.randn(768, 16)
train_x, train_y = all_x[:512].to(device), all_y[:512].to(device)
test_x, test_y = all_x[512:].to(device), all_y[512:].to(device)


class Tracker(nn.Module):
    def __init__(self):
        super().__init__()
        self.read, self.carry, self.head = nn.Linear(16, 24), nn.Linear(24, 24), nn.Linear(24, 4)

    def forward(self, x, ids, states):
        previous = torch.stack([states[i] for i in ids])
        hidden = F.relu(self.read(x) + 0.3 * self.carry(previous))
        for i, row in zip(ids, hidden.detach()):
            states[i] = row
        return self.head(hidden)


model = Tracker().to(device)
states = {i: torch.zeros(24, device=device) for i in range(400)}
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
losses = []
for step in range(80):
    ids = [(step * 20 + k) % 400 for k in range(20)]
    loss = F.cross_entropy(model(train_x[ids], ids, states), train_y[ids])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
table = torch.stack([states[i] for i in range(400)])
targets = F.one_hot(train_y[:400], 4).float()
probe = torch.linalg.solve(table.T @ table + torch.eye(24, device=device), table.T @ targets)
figures = {"loss": sum(losses[-20:]) / 20, "probe": F.mse_loss(table @ probe, targets).item()}
print("RESULT " + json.dumps(figures))
