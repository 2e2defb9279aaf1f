"""The shapes that real projects have. Each is converted in fp16, which needs every edit, and run against its original."""

from pathlib import Path

import pytest
import torch

from helpers import convert, declined, figures, run, write

COMMON = """
import json, torch
from torch import nn
torch.manual_seed(0)
def build(inputs=8, outputs=8): return nn.Sequential(nn.Linear(inputs, 32), nn.Tanh(), nn.Linear(32, outputs))
def batches(): return (torch.randn(16, 8) for _ in range(25))
def finish(loss): print("RESULT", json.dumps({"loss": float(loss.detach())}))
"""
SHAPES = {
    "a class in another file that works by side effect": {
        "train.py": "from engine import Engine\nEngine().fit()\n",
        "engine.py": """
            from common import *
            class Engine:
                def __init__(self):
                    self.net = build(); self.opt = torch.optim.Adam(self.net.parameters(), 0.01)
                def forward(self):
                    self.out = self.net(self.x)
                def backward(self):
                    self.loss = (self.out - self.x).square().mean()
                    self.loss.backward()
                def update(self): self.opt.step(); self.opt.zero_grad()
                def fit(self):
                    for self.x in batches():
                        self.forward(); self.backward(); self.update()
                    finish(self.loss)
                def export(self):
                    with torch.no_grad():
                        return self.net(self.x)
            """,
    },
    "a partial of an inherited method": {
        "train.py": """
            import functools
            from common import *
            class Objective:
                def losses(self, model, x): return {"loss": (model(x) - x).square().mean()}
            class Wrapped(Objective):
                def losses(self, model, x): return super().losses(model, x)
            net, objective = build(), Wrapped()
            opt = torch.optim.SGD(net.parameters(), 0.1)
            for x in batches():
                compute = functools.partial(objective.losses, net, x)
                terms = compute()
                opt.zero_grad(); terms["loss"].backward(); opt.step()
            finish(terms["loss"])
            """,
    },
    "an optimizer from a configuration, inside a wrapper": {
        "train.py": """
            from common import *
            import torch as th
            def make(module, spec, *args): return getattr(module, spec["type"])(*args, **spec["args"])
            class Warmed:
                def __init__(self, inner): self.inner = inner
                def advance(self): self.inner.step(); self.inner.zero_grad()
            net = build()
            optimizer = make(th.optim, {"type": "Adam", "args": {"lr": 0.01}}, net.parameters())
            wrapper = Warmed(optimizer)
            for x in batches():
                (loss := (net.forward(x) - x).square().mean()).backward()
                wrapper.advance()
            finish(loss)
            """,
    },
    "an optimizer from a stored callable": {
        "train.py": """
            from common import *
            import sys, types
            settings = types.SimpleNamespace(**{"optimizer": vars(sys.modules["torch.optim"])["Adam"]})
            net = build()
            optimizer = settings.optimizer(params=net.parameters())
            for x in batches():
                loss = (net(x) - x).square().mean()
                optimizer.zero_grad(); loss.backward(); optimizer.step()
            finish(loss)
            """,
    },
    "a GAN with three backward calls": {
        "train.py": """
            from common import *
            maker, critic = build(), build(8, 1)
            first, second = (torch.optim.RMSprop(net.parameters(), 1e-3) for net in (maker, critic))
            for x in batches():
                critic.zero_grad()
                nn.functional.softplus(-critic(x + 1)).mean().backward()
                fake = maker(torch.randn(16, 8))
                nn.functional.softplus(critic(fake.detach())).mean().backward()
                second.step(); maker.zero_grad()
                loss = nn.functional.softplus(-critic(fake)).mean()
                loss.backward(); first.step()
            finish(loss)
            """,
    },
    "an RL update through named methods, with a target network": {
        "train.py": """
            import copy
            from common import *
            class Agent(nn.Module):
                def __init__(self):
                    super().__init__(); self.actor, self.critic = build(8, 3), build(8, 1)
                def judge(self, state):
                    return torch.distributions.Categorical(logits=self.actor(state)), self.critic(state)
            agent = Agent(); target = copy.deepcopy(agent)
            opt = torch.optim.Adam(agent.parameters(), 0.01)
            for state in batches():
                with torch.no_grad():
                    goal = state[:, :1] + 0.5 * target.judge(state)[1]
                policy, value = agent.judge(state)
                loss = (value - goal).square().mean() - policy.log_prob(state[:, :3].argmax(1)).mean()
                opt.zero_grad(); loss.backward(); opt.step()
                for old, new in zip(target.parameters(), agent.parameters()): old.data.lerp_(new.data, 0.1)
            finish(loss)
            """,
    },
    "a package in src": {
        "train.py": "import sys\nsys.path.insert(0, 'src')\nfrom lab.loops import basic as loop\nloop.fit()\n",
        "src/lab/__init__.py": "",
        "src/lab/loops/__init__.py": "",
        "src/lab/parts.py": "from common import *\nfrom torch.optim import AdamW as Optimizer\n",
        "src/lab/loops/basic.py": """
            from ..parts import *
            def fit():
                net = build(); opt = Optimizer(net.parameters(), 0.01)
                for x in batches():
                    loss = (net(x) - x).square().mean()
                    opt.zero_grad(); loss.backward(); opt.step()
                finish(loss)
            """,
    },
}


@pytest.mark.parametrize("shape", SHAPES)
def test_shape(shape, project):
    write({"common.py": COMMON, **SHAPES[shape]})
    expected = figures(run())
    conversion = convert(level="O2", dtype="fp16")
    outcome, text = run(), b"".join(change.after for change in conversion.changes).decode()
    assert figures(outcome) == pytest.approx(expected, rel=0.01) and set(outcome.products) == {torch.float16}
    assert "autohalf.fuse(" in text and "not converted" not in outcome.stderr
    assert "def export" not in text or "no_grad():\n            return" in text


def test_a_finite_difference_of_gradients_stays_in_fp32(project):
    script = """
        from common import *
        net, x = build(), next(batches())
        def bend():
            before = torch.autograd.grad(net(x).square().mean(), net[0].weight)
            net[2].weight.data += 1e-4
            after = torch.autograd.grad(net(x).square().mean(), net[0].weight)
            return [(b - a) / 1e-4 for a, b in zip(before, after)]
        finish(bend()[0].norm())
        """
    write({"common.py": COMMON, "train.py": script})
    expected = figures(run())
    assert "subtracted from a nearby one" in declined(convert(dtype="bf16")) and figures(run()) == expected


MIXED = """
from common import *
net = build(){cast}
opt = torch.optim.Adam(net.parameters(), 0.01)
scaler = {scaler}
for x in batches():
    x = x.to(net[0].weight.dtype)
    with {context}:
        loss = (net(x) - x).square().mean()
    opt.zero_grad()
    {update}
finish(loss)
"""
PLAIN = {"cast": "", "scaler": "None", "context": "torch.enable_grad()", "update": "loss.backward(); opt.step()"}
OWN_AMP = {
    "scaler": "torch.amp.GradScaler('cpu')",
    "context": "torch.autocast('cpu', torch.float16, enabled=len(x) > 1)",
    "update": "scaler.scale(loss).backward(); scaler.unscale_(opt); nn.utils.clip_grad_norm_(net.parameters(), 1); scaler.step(opt); scaler.update()",
}


@pytest.mark.parametrize(
    ("own", "note"),
    [
        (OWN_AMP, "already uses torch.amp"),
        ({"cast": ".double()"}, "in float64"),
        ({"cast": ".to(torch.bfloat16)"}, "in 16 bits"),
    ],
)
def test_a_precision_of_its_own_stays_with_a_true_note(own, note, project):
    write({"common.py": COMMON, "train.py": MIXED.format(**PLAIN | own)})
    expected = run()
    conversion, text = convert(level="O2", dtype="fp16"), Path("train.py").read_text()
    assert note in declined(conversion) and 'configure(level="O0")' in text and "autohalf.fuse(" in text
    assert "autohalf.autocast" not in text and "autohalf.backward" not in text
    assert run().products == expected.products and figures(run()) == pytest.approx(figures(expected), rel=0.01)


def test_a_model_that_a_flag_puts_in_fp16_keeps_that(project):
    flagged = {"cast": "\nif len(net): net[2].half(); net[1].register_forward_hook(lambda m, x, y: y.half())"}
    script = MIXED.format(**PLAIN | flagged).replace("build()", "build(8, 800)").replace("net(x) - x", "net(x).float()")
    write({"common.py": COMMON, "train.py": script.replace("Adam", "SGD")})
    convert(dtype="bf16")
    outcome = run()
    assert torch.bfloat16 not in outcome.products and "keeps its own precision" in outcome.stderr


def test_a_script_with_its_own_amp_is_tried_with_and_without_the_takeover(tune):
    write({"common.py": COMMON, "train.py": MIXED.format(**PLAIN | OWN_AMP)})
    done = tune("--trials", "3", "--run-steps", "1")
    assert all(trial["status"] in ("ok", "pruned") for trial in done.trials)
    original, *others = (trial["summary"] for trial in done.trials)
    assert original == "original" and {"O0", "O3 bf16 takeover"} < set(others)
    assert sum(summary.startswith("stock recipe") for summary in others) == 1
