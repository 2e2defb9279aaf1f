"""A batch with an action of -1, which Categorical.log_prob rejects with ValueError, must be skipped and not end the run."""
import json

import torch
import torch.nn as nn
from torch.distributions import Categorical

torch.manual_seed(5)
device = "cuda" if torch.cuda.is_available() else "cpu"


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 48), nn.Tanh(), nn.Linear(48, 5))

    def forward(self, observation, action):
        choice = Categorical(logits=self.net(observation))
        return choice.log_prob(action), choice.entropy()


model = Policy().to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
expert = torch.randn(8, 5)
observations = torch.randn(90, 64, 8)
actions = (observations @ expert + torch.randn(90, 64, 5)).argmax(-1)
actions[[27, 55, 71], 3] = -1  # the logger dropped these
losses, skipped = [], 0
for step in range(90):
    observation, action = observations[step].to(device), actions[step].to(device)
    try:
        log_prob, entropy = model(observation, action)
    except ValueError:
        skipped += 1
        continue
    loss = -log_prob.mean() - 0.01 * entropy.mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
figures = {
    "loss": sum(losses[-20:]) / 20,
    "skipped": skipped,
}
print("RESULT " + json.dumps(figures))
