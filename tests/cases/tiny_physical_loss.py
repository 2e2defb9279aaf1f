"""A loss of about 1e-9, whose gradients are far below fp16's range, must still train the model."""
import json

import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"


class Solver:
    def __init__(self):
        self.field = nn.Sequential(nn.Linear(3, 24), nn.Tanh(), nn.Linear(24, 1)).to(device)
        self.optimizer = torch.optim.Adam(self.field.parameters(), lr=0.01, eps=1e-20)

    def forward(self, points):
        self.displacement = 1e-4 * self.field(points)

    def learn(self, measured):
        self.residual = (self.displacement - measured).square().mean()
        self.optimizer.zero_grad()
        torch.autograd.backward([self.residual])
        self.optimizer.step()


torch.manual_seed(37)
points = torch.randn(300, 3)
measured = (1e-4 * (points[:, :1].sin() + 0.2 * torch.randn(300, 1))).to(device)
solver = Solver()
for _ in range(40):
    solver.forward(points.to(device))
    solver.learn(measured)
print("RESULT " + json.dumps({"residual_times_1e9": 1e9 * solver.residual.item()}))
