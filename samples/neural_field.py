"""Fits a generated picture with an MLP over random Fourier features of the pixel coordinates."""

import argparse
import math

import torch
import torch.nn.functional as F
from torch import nn


class FourierFeatures(nn.Module):
    def __init__(self, count, scale):
        super().__init__()
        self.frequencies = nn.Parameter(scale * torch.randn(2, count))

    def forward(self, coordinates):
        angles = 2 * math.pi * (coordinates @ self.frequencies)
        return torch.cat([angles.sin(), angles.cos()], dim=-1)


class Field(nn.Module):
    def __init__(self, width, depth, scale):
        super().__init__()
        self.features = FourierFeatures(width // 2, scale)
        layers = [part for _ in range(depth) for part in (nn.Linear(width, width), nn.ReLU())]
        self.mlp = nn.Sequential(*layers, nn.Linear(width, 3))

    def forward(self, coordinates):
        return self.mlp(self.features(coordinates))


def make_picture(side):
    """Rings that narrow towards the edge, so that there is detail at every scale."""
    axis = torch.linspace(0, 1, side)
    coordinates = torch.cartesian_prod(axis, axis)
    radius = (coordinates - 0.5).norm(dim=-1, keepdim=True)
    return coordinates, torch.sin(side * radius**2 * torch.tensor([0.5, 1.0, 1.5]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="a small picture and model, for a CPU")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--scale", type=float, default=40.0, help="of the frequencies")
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--save", help="where to write the trained weights")
    args = parser.parse_args()

    torch.manual_seed(0)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    side, width, depth, batch_size = (48, 128, 2, 1024) if args.small else (1024, 1024, 6, 65536)
    coordinates, colours = (t.to(device) for t in make_picture(side))
    model = Field(width, depth, args.scale).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=args.lr)

    for step in range(1, args.steps + 1):
        chosen = torch.randint(len(coordinates), (batch_size,), device=device)
        loss = F.mse_loss(model(coordinates[chosen]), colours[chosen])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 100 == 0:
            print(f"step {step} loss {loss.item():.5f}")

    if args.save:
        torch.save(model.state_dict(), args.save)


if __name__ == "__main__":
    main()
