"""Features that a helper function records in a global must work in a centre loss outside the model."""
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


TAPS = {}


def tap(name, value):
    TAPS[name] = value
    return value


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp(16, 32, 8)
        self.head = nn.Linear(8, 4)

    def forward(self, x):
        return self.head(tap("embedding", self.body(x)))


def mlp(inputs, hidden, outputs):
    return nn.Sequential(nn.Linear(inputs, hidden), nn.GELU(), nn.Linear(hidden, outputs))


model = Net().to(device)
anchors = torch.randn(4, 8, device=device)
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
losses = []
for step in range(90):
    index = torch.randint(0, 512, (32,))
    x, y = train_x[index], train_y[index]
    logits = model(x)
    similarity = TAPS["embedding"] @ anchors.T
    loss = F.cross_entropy(logits, y) + 0.5 * F.cross_entropy(similarity, y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
model.eval()
with torch.no_grad():
    test_logits = torch.cat([model(chunk) for chunk in test_x.split(8)])
figures = {"loss": sum(losses[-20:]) / 20, "test": F.cross_entropy(test_logits, test_y).item()}
print("RESULT " + json.dumps(figures))
