"""A small training script with places to plant habits and faults."""

from helpers import write

LOOP = """
import argparse, os, sys, torch
from torch import nn
parser = argparse.ArgumentParser(); parser.add_argument("-n", "--passes", type=int, default=1)
passes = parser.parse_known_args()[0].passes
{before}
class Part(nn.Linear):
    def forward(self, x):
        h = super().forward(x)
        {inside}
        return h
net = nn.Sequential(nn.Linear(32, 32), nn.Tanh(), Part(32, 32), nn.Linear(32, 1))
optimizer = torch.optim.SGD(net.parameters(), lr=0.05)
for step in range({steps}):
    for _ in range(passes):
        x = torch.randn(16, 32)
        loss = (net(x)[:, 0] - x[:, 0]).square().mean()
        loss.backward()
    optimizer.step(); optimizer.zero_grad()
"""


def write_loop(name="train.py", *, before="", inside="", steps=40):
    write({name: LOOP.format(before=before, inside=inside, steps=steps)})
