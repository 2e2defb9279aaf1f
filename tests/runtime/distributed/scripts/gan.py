"""Two optimizers, two passes for one step, BatchNorm in a call without gradients, and weights frozen in turn."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
loader = DataLoader(TensorDataset(torch.randn(45, 6) + 1, torch.randn(45, 4)), batch_size=11, drop_last=True)
generator = nn.Sequential(nn.Linear(4, 16, bias=False), nn.BatchNorm1d(16), nn.GELU(), nn.Linear(16, 6))
critic = nn.Sequential(nn.Linear(6, 16), nn.GELU(), nn.Linear(16, 1))
for_generator, for_critic = (torch.optim.SGD(net.parameters(), lr=0.05, momentum=0.5) for net in (generator, critic))
losses = []
for _ in range(3):
    for real, noise in loader:
        critic.requires_grad_(True)
        for_critic.zero_grad()
        nn.functional.softplus(-critic(real)).mean().backward()
        with torch.no_grad():
            fake = generator(noise)
        nn.functional.softplus(critic(fake)).mean().backward()
        for_critic.step()
        critic.requires_grad_(False)
        for_generator.zero_grad()
        loss = nn.functional.softplus(-critic(generator(noise))).mean()
        loss.backward()
        for_generator.step()
        losses.append(loss.item())
RESULT = {"losses": losses, "weights": [*generator.state_dict().values(), *critic.state_dict().values()]}
