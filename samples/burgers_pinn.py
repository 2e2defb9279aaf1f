"""A physics-informed network for Burgers' equation, u_t + u u_x = nu u_xx, with u(0, x) = -sin(pi x)."""

import argparse
import math

import torch
from torch import nn


class Solution(nn.Module):
    def __init__(self, width, depth):
        super().__init__()
        layers = [nn.Linear(2, width), nn.Tanh()]
        for _ in range(depth - 1):
            layers += [nn.Linear(width, width), nn.Tanh()]
        self.net = nn.Sequential(*layers, nn.Linear(width, 1))

    def forward(self, t, x):
        return self.net(torch.cat([t, x], dim=1))


def residual(model, t, x, nu):
    t, x = t.requires_grad_(), x.requires_grad_()
    u = model(t, x)
    u_t, u_x = torch.autograd.grad(u, (t, x), torch.ones_like(u), create_graph=True)
    u_xx = torch.autograd.grad(u_x, x, torch.ones_like(u_x), create_graph=True)[0]
    return u_t + u * u_x - nu * u_xx


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="a small network and few points, for a CPU")
    parser.add_argument("--steps", type=int, default=10000)
    parser.add_argument("--nu", type=float, default=0.01 / math.pi)
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--log-every", type=int, default=500)
    parser.add_argument("--save", help="where to write the trained weights")
    args = parser.parse_args()

    torch.manual_seed(0)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    width, depth, inside, on_edges = (16, 2, 256, 32) if args.small else (64, 6, 10000, 256)
    model = Solution(width, depth).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=args.lr)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)

    for step in range(1, args.steps + 1):
        t = torch.rand(inside, 1, device=device)
        x = torch.rand(inside, 1, device=device) * 2 - 1
        x_start = torch.rand(on_edges, 1, device=device) * 2 - 1
        t_wall = torch.rand(on_edges, 1, device=device)

        equation = residual(model, t, x, args.nu).pow(2).mean()
        start = (model(torch.zeros_like(x_start), x_start) + torch.sin(math.pi * x_start)).pow(2).mean()
        walls = model(t_wall, x_start.sign()).pow(2).mean()
        loss = equation + start + walls
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()

        if step % args.log_every == 0:
            print(f"step {step} loss {loss.item():.5f} equation {equation.item():.5f}")

    if args.save:
        torch.save(model.state_dict(), args.save)


if __name__ == "__main__":
    main()
