"""Soft actor-critic on recorded transitions of a point mass that should come to rest at the origin."""

import argparse
import copy

import torch
import torch.nn.functional as F
from torch import nn


def mlp(inputs, width, outputs):
    return nn.Sequential(
        nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, outputs)
    )


class Actor(nn.Module):
    def __init__(self, state_size, action_size, width):
        super().__init__()
        self.net = mlp(state_size, width, 2 * action_size)

    def forward(self, state):
        mean, log_std = self.net(state).chunk(2, dim=-1)
        normal = torch.distributions.Normal(mean, log_std.clamp(-5, 2).exp())
        drawn = normal.rsample()
        action = drawn.tanh()
        log_prob = normal.log_prob(drawn) - torch.log(1 - action.pow(2) + 1e-6)
        return action, log_prob.sum(-1, keepdim=True)


class Critic(nn.Module):
    def __init__(self, state_size, action_size, width):
        super().__init__()
        self.q1 = mlp(state_size + action_size, width, 1)
        self.q2 = mlp(state_size + action_size, width, 1)

    def forward(self, state, action):
        both = torch.cat([state, action], dim=-1)
        return self.q1(both), self.q2(both)


def record_transitions(count, axes):
    state, action = torch.randn(count, 2 * axes), torch.rand(count, axes) * 2 - 1
    position, velocity = state.chunk(2, dim=-1)
    velocity = 0.9 * velocity + 0.3 * action
    next_state = torch.cat([position + 0.1 * velocity, velocity], dim=-1)
    return state, action, -next_state.pow(2).mean(-1, keepdim=True), next_state


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="small networks, for a CPU")
    parser.add_argument("--steps", type=int, default=20000)
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--lr", type=float, default=3e-4)
    parser.add_argument("--gamma", type=float, default=0.99)
    parser.add_argument("--tau", type=float, default=0.005)
    parser.add_argument("--log-every", type=int, default=500)
    parser.add_argument("--save", help="where to write the actor's weights")
    args = parser.parse_args()

    torch.manual_seed(0)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    count, axes, width = (2000, 2, 32) if args.small else (500_000, 8, 256)
    buffer = [tensor.to(device) for tensor in record_transitions(count, axes)]
    actor = Actor(2 * axes, axes, width).to(device)
    critic = Critic(2 * axes, axes, width).to(device)
    target = copy.deepcopy(critic).requires_grad_(False)
    log_alpha = torch.zeros(1, device=device, requires_grad=True)
    critic_optimizer = torch.optim.Adam(critic.parameters(), lr=args.lr)
    actor_optimizer = torch.optim.Adam(actor.parameters(), lr=args.lr)
    alpha_optimizer = torch.optim.Adam([log_alpha], lr=args.lr)

    for step in range(1, args.steps + 1):
        chosen = torch.randint(count, (args.batch_size,), device=device)
        state, action, reward, next_state = [tensor[chosen] for tensor in buffer]
        alpha = log_alpha.exp().detach()

        with torch.no_grad():
            next_action, next_log_prob = actor(next_state)
            next_value = torch.min(*target(next_state, next_action)) - alpha * next_log_prob
            wanted = reward + args.gamma * next_value
        q1, q2 = critic(state, action)
        critic_loss = F.mse_loss(q1, wanted) + F.mse_loss(q2, wanted)
        critic_optimizer.zero_grad()
        critic_loss.backward()
        critic_optimizer.step()

        new_action, log_prob = actor(state)
        actor_loss = (alpha * log_prob - torch.min(*critic(state, new_action))).mean()
        actor_optimizer.zero_grad()
        actor_loss.backward()
        actor_optimizer.step()

        alpha_loss = -(log_alpha * (log_prob.detach() - axes)).mean()
        alpha_optimizer.zero_grad()
        alpha_loss.backward()
        alpha_optimizer.step()

        for slow, fast in zip(target.parameters(), critic.parameters(), strict=True):
            slow.data.copy_(args.tau * fast.data + (1 - args.tau) * slow.data)

        if step % args.log_every == 0:
            print(f"step {step} critic loss {critic_loss.item():.4f} actor {actor_loss.item():.4f}")

    if args.save:
        torch.save(actor.state_dict(), args.save)


if __name__ == "__main__":
    main()
