"""The ops from a draw on the CPU to its copy give, when run again, what the script's own lines would."""

import pytest
import torch

from autohalf.runtime.core import torch_private
from autohalf.runtime.python_state.host_draws import HostDraws
from autohalf.runtime.python_state.op_facts import facts_of


class Noting(torch_private.DispatchMode):
    def __init__(self):
        super().__init__()
        self.draws = HostDraws()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return self.draws.run(facts_of(op), args, kwargs or {})


def into_a_constant():
    scale, step = torch.tensor([1.0, 2.0, 3.0]), torch.ones(2)
    scale[:2] += torch.rand(2) * step
    step.zero_()
    return scale.unsqueeze_(0)


@pytest.mark.parametrize(
    "draw",
    [into_a_constant, lambda: torch.randperm(9)[2:].sort().values, lambda: torch.empty(2, 3).normal_().T.reshape(-1)],
)
def test_drawing_again(draw):
    with Noting() as noting:
        drawn = draw()
    noting.draws.copy_at_replay(copy := torch.empty_like(drawn), drawn)
    for seed in range(3):
        torch.manual_seed(seed)
        noting.draws.draw_again()
        after = torch.rand(1)
        torch.manual_seed(seed)
        assert torch.equal(copy, draw()) and after == torch.rand(1)
