"""Optimizers in the styles that libraries and scripts write them in."""

import logging
import math
import random

import numpy as np
import torch
from torch.nn.utils import clip_grad_norm_
from torch.optim import Optimizer

logger = logging.getLogger(__name__)


class Warmup:
    def __init__(self):
        self.length, self.warned_at = 4, 0

    def factor(self, step):
        if step > 6 and step > self.warned_at:
            logger.debug("past the end")
            self.warned_at = step
        return min(step / self.length, 1 / np.sqrt(step + 1))


class Loop(Optimizer):
    """Subclasses write `update`, for one parameter."""

    def __init__(self, params, lr=0.05):
        super().__init__(params, {"lr": lr, "decay": 0.1, "schedule": Warmup()})
        self.steps = 0

    @torch.no_grad()
    def step(self, closure=None):
        loss = closure() if closure is not None else None
        self.steps += 1
        for group in self.param_groups:
            for place, p in enumerate(group["params"]):
                if p.grad is None:
                    continue
                state = self.state[p]
                if len(state) == 0:
                    state.update(step=0, m=torch.zeros_like(p.data), v=torch.zeros_like(p.data))
                state["step"] += 1
                self.update(p, p.grad.data, state, group, place)
        return loss


class ClippingAdam(Loop):
    def update(self, p, grad, state, group, place):
        if grad.is_sparse:
            raise RuntimeError("no sparse gradients")
        clip_grad_norm_(p, 1.0)
        state["m"].mul_(0.9).add_(1 - 0.9, grad)
        state["v"].mul_(0.99).addcmul_(1 - 0.99, grad, grad)
        update = state["m"] / (state["v"].sqrt() + 1e-6)
        if group["decay"] > 0:
            update += group["decay"] * p.data
        p.data.add_(-(group["lr"] * group["schedule"].factor(state["step"] - 1) * update))


class Lion(Loop):
    def update(self, p, grad, state, group, place):
        if len(p.shape) > 1 and not getattr(p, "keeps_its_size", False):
            p.mul_(1 - group["lr"] * group["decay"])
        p.add_((state["m"] * 0.9 + grad * 0.1).sgn_(), alpha=-group["lr"])
        state["m"].lerp_(grad, 0.01)


class Lamb(Loop):
    def update(self, p, grad, state, group, place):
        state["m"].mul_(0.9).add_(grad, alpha=0.1)
        state["v"].mul_(0.99).addcmul_(grad, grad, value=0.01)
        weight_norm = p.data.pow(2).sum().sqrt().clamp(0, 10)
        update = state["m"] / state["v"].sqrt().add(1e-6)
        update_norm = torch.norm(update)
        trust = 1 if weight_norm == 0 or update_norm == 0 else weight_norm / update_norm
        state["trust"] = trust
        p.data.add_(update, alpha=-group["lr"] * trust)


class Lars(Loop):
    def update(self, p, grad, state, group, place):
        weight_norm, grad_norm = p.norm(2), torch.linalg.norm(grad)
        trust = torch.where(
            weight_norm > 0, torch.where(grad_norm > 0, weight_norm * torch.div(1.0, grad_norm), 1.0), 1.0
        )
        state["m"] = 0.9 * state["m"] + trust * grad
        p.data = p.data - group["lr"] * state["m"] / (p.size(0) + p.numel())


class CautiousAmsgrad(Loop):
    def update(self, p, grad, state, group, place):
        grad, m, v = grad.float(), state["m"], state["v"]
        m.mul_(0.9).add_(grad, alpha=0.1)
        torch.max(v, grad**2, out=v)
        mask = (m * grad > 0).to(grad.dtype)
        mask.div_(mask.mean().clamp_(min=1e-3))
        size = group["lr"] * math.sqrt(1 - 0.99**self.steps)
        p.data -= size * (m * mask) / (v.sqrt() + 1e-3)
        if state["step"] % 3 == 0:
            state["slow"] = (1 - 0.5) * state.get("slow", p.detach().clone()) + 0.5 * p
            p.copy_(state["slow"])


class NoisyNowAndThen(Loop):
    def update(self, p, grad, state, group, place):
        p.sub_(grad, alpha=group["lr"])
        if self.steps == 5:
            p.add_(torch.randn_like(p))


TRACED = [ClippingAdam, Lion, Lamb, Lars, CautiousAmsgrad, NoisyNowAndThen]


class DecaysByDepth(Loop):
    def update(self, p, grad, state, group, place):
        p.sub_(grad, alpha=group["lr"] * (0.5 if place > 8 else 1))


class SlowsDownSomeLate(Loop):
    def update(self, p, grad, state, group, place):
        p.sub_(grad, alpha=group["lr"] * (0.5 if place > 8 and self.steps > 5 else 1))


class CountsParameters(Loop):
    updates = 0

    def update(self, p, grad, state, group, place):
        self.updates += 1
        p.sub_(grad, alpha=group["lr"])


class KnowsParametersById(Loop):
    def __init__(self, params):
        super().__init__(params)
        self.slow = [id(self.param_groups[0]["params"][3])]

    def update(self, p, grad, state, group, place):
        p.sub_(grad, alpha=0.001 if id(p) in self.slow else 0.1)


class KnowsOneParameter(Loop):
    def __init__(self, params):
        super().__init__(params)
        self.slow = self.param_groups[0]["params"][3]

    def update(self, p, grad, state, group, place):
        p.sub_(grad, alpha=0.001 if p is self.slow else 0.1)


class SkipsAtRandom(Loop):
    def update(self, p, grad, state, group, place):
        p.sub_(grad, alpha=0.1 * (random.random() > 0.02))


class ReadsNorms(Loop):
    def update(self, p, grad, state, group, place):
        p.sub_(grad, alpha=0.1 / (1 + grad.norm().item()))


class RemembersTheLastNorm(Loop):
    def update(self, p, grad, state, group, place):
        group["norm"] = grad.norm() + (group["norm"] if place else 1)
        p.sub_(grad / group["norm"])


class Factored(Loop):
    def update(self, p, grad, state, group, place):
        p.sub_(grad / (1 + grad.square().mean(-1, keepdim=True)), alpha=0.1)


REFUSED = {
    DecaysByDepth: "the number or the order",
    CountsParameters: "the number or the order",
    KnowsParametersById: "uses id",
    KnowsOneParameter: "uses a Parameter",
    SkipsAtRandom: "uses random.random",
    ReadsNorms: "calls item",
    RemembersTheLastNorm: "uses a Tensor",
    Factored: "calls mean",
}
