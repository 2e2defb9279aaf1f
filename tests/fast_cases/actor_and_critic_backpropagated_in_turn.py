"""Two independent towers of one module may each have a backward pass of their own without retain_graph."""

import json

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


class ActorCritic(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4))
        self.critic = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 1))

    def forward(self, states):
        return self.actor(states).softmax(-1), self.critic(states).squeeze(-1)


torch.manual_seed(0)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
model = ActorCritic().to(device)
actor_optimizer = torch.optim.Adam(model.actor.parameters(), lr=3e-3)
critic_optimizer = torch.optim.Adam(model.critic.parameters(), lr=3e-3)
payoff, returns, errors = (torch.randn(16, 4) / 4).to(device), [], []
for _ in range(50):
    states = torch.randn(256, 16).to(device)
    rewards = states @ payoff + 1
    policy, value = model(states)
    expected = (policy * rewards).sum(1)
    critic_loss = F.mse_loss(value, expected.detach())
    critic_optimizer.zero_grad()
    critic_loss.backward()
    critic_optimizer.step()
    actor_loss = -(expected - value.detach()).mean()
    actor_optimizer.zero_grad()
    actor_loss.backward()
    actor_optimizer.step()
    returns.append(expected.mean().item())
    errors.append(critic_loss.item())

figures = {"return": np.mean(returns[-10:]), "critic_error": np.mean(errors[-10:])}
print("RESULT " + json.dumps(figures))
