"""A whole update is replayed, with its optimizers' steps between the graphs, and trains as it does without them."""

import copy
import math
import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import autohalf
from autohalf.runtime.updates.update_validity import UpdateValidity
from helpers import events, notes

pytestmark = pytest.mark.usefixtures("graph_device", "reference_kernels")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
STEPS = 14


def network(outputs=1):
    return nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Dropout(0.1), nn.Linear(16, outputs)).to(DEVICE)


class Agent:
    def __init__(self, optimizer=torch.optim.Adam):
        self.actor, self.critic = network(4), network()
        self.target = copy.deepcopy(self.critic).requires_grad_(False)
        self.log_alpha = torch.zeros(1, device=DEVICE, requires_grad=True)
        groups = self.actor.parameters(), self.critic.parameters(), [self.log_alpha]
        self.for_actor, self.for_critic, self.for_alpha = (autohalf.fuse(optimizer(g, lr=0.01)) for g in groups)
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.for_critic, 0.9)

    def train_critic(self, x):
        with autohalf.autocast():
            loss = F.mse_loss(self.critic(x), x[:, :1] + 0.9 * self.target(x.flip(0)))
        self.for_critic.zero_grad()
        autohalf.backward(loss)
        self.for_critic.step()
        return loss

    def state(self):
        weights = [*self.actor.parameters(), *self.critic.parameters(), *self.target.parameters(), self.log_alpha]
        return weights, [weight.grad for weight in weights], self.for_critic.state_dict()["state"]


def actor_critic(agent, x):
    log = {"critic": agent.train_critic(x).item()}
    agent.schedule.step()
    with autohalf.autocast():
        policy = torch.distributions.Normal(agent.actor(x), 0.5)
        action = policy.rsample()
        loss = (agent.log_alpha.exp().detach() * policy.log_prob(action).mean() - agent.critic(action).mean()).sum()
    agent.actor.zero_grad()
    autohalf.backward(loss)
    norm = autohalf.clip_grad_norm_(agent.actor.parameters(), 0.1)
    agent.for_actor.step()
    autohalf.backward(agent.log_alpha * action.detach().square().mean())
    agent.for_alpha.step()
    agent.for_alpha.zero_grad()
    for theirs, ours in zip(agent.target.parameters(), agent.critic.parameters(), strict=True):
        theirs.data.copy_(0.9 * theirs.data + 0.1 * ours.data)
    return log | {"sum": -loss.item() / 2 + log["critic"], "norm": norm, "alpha": agent.log_alpha.exp().item()}


def compare(
    update, arguments=lambda agent, step: (), level="O0", steps=STEPS, decorator=autohalf.whole_step, **options
):
    """Returns the number of updates that were replayed."""
    results = []
    for graphs in (False, True):
        autohalf.reset()
        autohalf.configure(level=level, dtype="bf16", graphs=graphs, whole_step=True)
        torch.manual_seed(0), random.seed(0)
        agent, kept = Agent(**options), []
        for step in range(steps):
            given = arguments(agent, step)
            kept += [decorator(update)(agent, torch.randn(8, 4).to(DEVICE), *given), given]
        results.append((kept, agent.state(), torch.rand(3, device=DEVICE)))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)
    return events().get("whole updates replayed", 0)


class SignDescent(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                weight.data.add_(weight.grad.tanh(), alpha=-group["lr"])


@pytest.mark.parametrize(
    "level, optimizer",
    [
        ("O0", torch.optim.SGD),
        ("O0", SignDescent),
        ("O1", torch.optim.RMSprop),
        ("O2", torch.optim.Adam),
        ("O3", torch.optim.Adam),
    ],
)
def test_an_actor_critic_update(level, optimizer):
    assert compare(actor_critic, level=level, optimizer=optimizer) >= STEPS - 8  # audits take three
    assert "CUDA graphs" not in notes()


class Rebinding(SignDescent):
    def step(self):
        super().step()
        self.defaults["steps"] = self.defaults.get("steps", 0) + 1
        for weight in self.param_groups[0]["params"] if self.defaults["steps"] == 10 else ():
            weight.data = weight.data / 2


def test_an_optimizer_that_may_move_its_weights_is_refused():
    assert not compare(actor_critic, optimizer=Rebinding) and "other memory" in notes()


def test_a_hook_that_moves_the_weights_in_mid_update_gets_a_warning():
    def move(optimizer, *_):
        for weight in optimizer.param_groups[0]["params"] if step == 10 else ():
            weight.data = weight.data.clone()

    autohalf.configure(level="O0", graphs=True, whole_step=True)
    (agent := Agent()).for_critic.register_step_post_hook(move)
    for step in range(STEPS):  # noqa: B007  (the hook reads it)
        autohalf.whole_step(actor_critic)(agent, torch.randn(8, 4).to(DEVICE))
    assert [tuple(finding["affected_steps"]) for finding in autohalf.report()["audit"]] == [(10, 10)]


def test_a_gradient_penalty_and_a_label_that_is_refilled():
    def update(agent, x, label):
        x.requires_grad_()
        with autohalf.autocast():
            score = agent.critic(x)
        (slope,) = autohalf.grad(score.sum(), x, create_graph=True)
        autohalf.backward(F.mse_loss(score, label) + slope.square().sum())
        label.fill_(0.5)
        with autohalf.autocast():
            autohalf.backward(F.mse_loss(agent.critic(-x), label))
        agent.for_critic.step()
        autohalf.zero_grad(agent.for_critic)

    assert compare(update, lambda agent, step: (torch.full((8, 1), step / 9, device=DEVICE),)) == STEPS - 5


def test_a_stepped_tensor_that_is_an_argument_is_read_after_its_step():
    def update(agent, x, log_alpha):
        autohalf.backward((log_alpha * agent.train_critic(x).detach()).sum())
        agent.for_alpha.step()
        return log_alpha.exp().item()

    assert compare(update, lambda agent, step: (agent.log_alpha,)) == STEPS - 5


def test_a_critic_that_is_frozen_through_a_list():
    def update(agent, x):
        for weight in agent.critic_weights:
            weight.requires_grad = False
        with autohalf.autocast():
            loss = agent.critic(agent.actor(x)).mean()
        autohalf.backward(loss)
        agent.for_actor.step()
        for weight in agent.critic_weights:
            weight.requires_grad = True

    def with_list(agent, step):
        vars(agent).setdefault("critic_weights", list(agent.critic.parameters()))
        return ()

    assert compare(update, with_list) == STEPS - 5


def test_a_critic_that_is_frozen_for_one_pass_gets_no_gradient_from_it_at_o3():
    def update(agent, x):
        agent.critic.requires_grad_(False)
        with autohalf.autocast():
            autohalf.backward(agent.critic(agent.actor(x)).mean())
        agent.critic.requires_grad_(True)
        with autohalf.autocast():
            autohalf.backward(agent.critic(x).square().mean())
        agent.for_critic.step()
        agent.for_critic.zero_grad()

    assert compare(update, level="O3") >= STEPS - 8


def test_an_optimizer_is_not_watched_although_the_code_names_its_attributes():
    def update(agent, x):
        return agent.train_critic(x * getattr(agent, "state", None).__name__.count("t")), agent.schedule.step()

    assert compare(update) == STEPS - 5


def test_a_backward_pass_into_an_earlier_forward_pass_is_refused():
    def with_action(agent, step):
        with autohalf.autocast():
            agent.action = agent.actor(torch.randn(8, 4).to(DEVICE))
        return ()

    assert not compare(lambda agent, x: autohalf.backward(agent.critic(agent.action).mean()), with_action)
    assert "computed before it began" in notes()


@pytest.mark.gpu
def test_an_update_that_draws_on_the_cpu():
    assert compare(lambda agent, x: agent.train_critic(agent.train_critic(x).detach() * torch.rand(8, 4).cuda())) == 9


def weighted(agent, x, weight):
    with autohalf.autocast():
        loss = agent.critic(x).square().mean() * (1 - weight) + weight * agent.actor(x).abs().mean()
    autohalf.backward(loss)
    agent.for_critic.step()
    return loss


def test_a_number_that_keeps_changing_becomes_a_tensor():
    assert compare(weighted, lambda agent, step: (0.9**step,)) >= STEPS - 7
    assert events()["changing numbers given as tensors"]


def test_a_branch_that_is_first_taken_later_gets_the_number_itself():
    def update(agent, x, weight):
        return weighted(agent, x[: round(8 * weight)] if agent.is_late else x, weight)

    def arguments(agent, step):
        agent.is_late = step > 9
        return (0.95**step,)

    assert compare(update, arguments)


def test_a_number_that_keeps_changing_becomes_a_tensor_for_a_loss_too():
    def compute_loss(agent, x, weight):
        with autohalf.autocast():
            return agent.critic(x).square().mean() * weight

    def step(agent, x, weight):
        autohalf.backward(loss := autohalf.whole_step(compute_loss)(agent, x, weight))
        agent.for_critic.step()
        return loss.item()

    compare(step, lambda agent, step: (0.9**step,), decorator=lambda function: function)
    assert events()["CUDA graph replays"] >= STEPS - 7


@pytest.mark.parametrize(
    "use", [lambda w: min(w, 0.5), math.sqrt, lambda w: w if isinstance(w, float) else 0.0], ids=["min", "sqrt", "type"]
)
def test_a_number_that_python_looks_at_stays_one(use):
    compare(lambda agent, x, weight: weighted(agent, x, use(weight)), lambda agent, step: (0.9**step,))
    assert not events().get("changing numbers given as tensors")


def test_a_loop_over_weights_gets_a_graph_of_its_own():
    @autohalf.graphed
    def update_ema(ema, model, decay):
        for theirs, ours in zip(ema.state_dict().values(), model.state_dict().values(), strict=True):
            theirs.mul_(decay).add_(ours * (1 - decay))

    def step(agent, x, decay):
        loss = agent.train_critic(x)
        update_ema(agent.target, agent.critic, decay)
        return loss

    assert compare(step, lambda agent, step: (step / 20,), "O3", decorator=lambda function: function) >= STEPS - 7


def test_derivatives_get_graphs_of_their_own_where_the_loss_gets_none():
    @autohalf.graphed
    def curvature(model, x):
        x.requires_grad = True
        with autohalf.autocast():
            (slope,) = autohalf.grad(model(x).sum(), x, create_graph=True)
        return autohalf.grad(slope.sum(), x, create_graph=True)[0]

    def compute_loss(agent, x):
        return curvature(agent.critic, x).square().mean() * len(x.detach().round().unique())

    def step(agent, x):
        autohalf.backward(autohalf.whole_step(compute_loss)(agent, x))
        agent.for_critic.step()
        return x.grad

    compare(step, decorator=lambda function: function)
    assert events()["CUDA graph replays"] >= 5


def reads_the_rate(agent, x):
    agent.train_critic(x), agent.schedule.step()
    return agent.for_critic.param_groups[0]["lr"]


def reads_a_gradient(agent, x):
    agent.train_critic(x)
    return agent.critic[0].weight.grad.norm()


def hands_on_a_graph(agent, x):
    agent.train_critic(x)
    return agent.actor(x)


def freezes_for_good(agent, x):
    agent.train_critic(x)
    agent.actor.requires_grad_(False)


def thawed(agent, step):
    agent.actor.requires_grad_(True)
    return ()


@pytest.mark.parametrize(
    "update, cause",
    [
        (reads_the_rate, "`param_groups` of an optimizer"),
        (reads_a_gradient, "`.grad`|a gradient"),
        (hands_on_a_graph, "could still differentiate"),
        (freezes_for_good, "`requires_grad`"),
        (lambda agent, x: math.isnan(agent.train_critic(x).item()), "the value of an `.item"),
        (lambda agent, x: agent.train_critic(x).item() > 1, "the value of an `.item"),
        (lambda agent, x: agent.train_critic(x * random.random()), "random numbers on the CPU"),
        (lambda agent, x: agent.for_critic.step(lambda: agent.train_critic(x)), "a closure"),
    ],
)
def test_what_a_replay_could_not_repeat_is_refused(update, cause):
    assert not compare(update, thawed)
    assert any(part in notes() for part in cause.split("|"))


def test_the_audit_alone_catches_a_stale_update(monkeypatch):
    monkeypatch.setattr(UpdateValidity, "first_change", lambda self, call: None)
    autohalf.configure(level="O0", graphs=True, whole_step=True)
    agent = Agent()
    for step in range(STEPS):
        agent.critic[2].p = 0.1 if step < 6 else 0.5
        autohalf.whole_step(Agent.train_critic)(agent, torch.randn(8, 4).to(DEVICE))
    assert [finding["path"] for finding in autohalf.report()["audit"]] == ["cuda_graphs"]


def test_replays_count_towards_the_models_precision_audits():
    compare(actor_critic, level="O2", steps=36)
    with_graphs = events()["audits"]
    assert with_graphs >= 2 + 3 * 3  # its own two, and three for each of its models
