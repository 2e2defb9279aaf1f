"""A convolution whose backward rounds errors to a fixed-point grid, using torch.nn.grad, must see their true size."""

import json

import torch
import torch.nn.functional as F
from torch import nn


class FixedPointConv(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return F.conv2d(x, weight, padding=1)

    @staticmethod
    def backward(ctx, error):
        x, weight = ctx.saved_tensors
        error = (error * 2**18).round().clamp(-127, 127) / 2**18
        for_x = torch.nn.grad.conv2d_input(x.shape, weight, error, padding=1)
        return for_x, torch.nn.grad.conv2d_weight(x, weight.shape, error, padding=1)


class QuantConv(nn.Conv2d):
    def forward(self, x):
        return FixedPointConv.apply(x, self.weight)


torch.manual_seed(12)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
model = nn.Sequential(QuantConv(2, 8, 3, bias=False), nn.ReLU(), nn.Conv2d(8, 2, 1)).to(device)
start = model[0].weight.detach().clone()
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5)
losses = []
for _ in range(50):
    x = torch.randn(16, 2, 10, 10).to(device)
    loss = F.mse_loss(model(x), x.roll(1, -1))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
print("RESULT " + json.dumps({"mean_loss": sum(losses) / 50, "kernel_moved": (model[0].weight - start).norm().item()}))
