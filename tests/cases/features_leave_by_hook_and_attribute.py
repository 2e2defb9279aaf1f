"""Activations that leave a model through a hook, an attribute or a distribution must be as usable as before."""
import json

import torch
import torch.nn.functional as F
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"


class Student(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(6, 12), nn.Tanh())
        self.mean = nn.Linear(12, 1)
        self.log_std = nn.Parameter(torch.zeros(1))

    def forward(self, x):
        self.code = self.trunk(x)
        return torch.distributions.Normal(self.mean(self.code), self.log_std.exp())


torch.manual_seed(40)
x = torch.randn(256, 6).to(device)
y = x[:, :1] - x[:, 1:2] + 0.8 * torch.randn(256, 1).to(device)
projection = torch.randn(12, 6).to(device) / 4
student, seen = Student().to(device), {}
student.trunk[0].register_forward_hook(lambda module, args, out: seen.update(pre=out))
optimizer = torch.optim.Adamax(student.parameters(), lr=0.02)
for step in range(30):
    belief = student(x)
    loss = -belief.log_prob(y).mean() + 0.1 * F.mse_loss(seen["pre"] @ projection, x)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print("RESULT " + json.dumps({"final_loss": loss.item(), "code": float(student.code.detach().cpu().numpy().std()),
                              "mean": float(belief.mean.detach().cpu().numpy().std())}))
