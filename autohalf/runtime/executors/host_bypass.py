"""Keeps a capture from copying from the CPU, or waiting for the GPU, where the result is the same without.

All that a call reads is compared before each replay. So a tensor that it makes on the CPU has the same values every
time, and is copied to the GPU once, unless it is random: then it is drawn and copied before each replay. A
distribution's checks of its arguments nearly always pass, so the graph goes on as if they had, and their verdict is
read once, after the replay.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..core import torch_private
from ..core.tensors import map_operands
from ..core.thread_state import thread
from ..python_state import op_facts
from ..python_state.host_draws import HostDraws
from ..python_state.host_use import HostUse, room_for, uploads
from ..python_state.watcher import all_eager, skipping_causal_test
from .graph_pool import Uncapturable

USES = 3  # the forward pass, a checkpoint's recomputation and the backward pass may each ask for a tensor
# After a failed check, these would stop the GPU. Each has the place of the operand at fault, and a value that is safe.
_ASSERTING = {
    "gather": (2, 0),
    **dict.fromkeys(("multinomial", "bernoulli", "poisson", "binary_cross_entropy"), (0, 0.5)),
}


class HostBypass(torch_private.DispatchMode):
    """Of one captured pass. Make it before the capture, and keep it as long as the graphs, which read its memory."""

    def __init__(self, use: HostUse, device: torch.device) -> None:
        super().__init__()
        self._use, self._taken, self._verdict = use, 0, None
        # Not the graph's own memory, which a replay may use for something else before it needs these values.
        self._memory = torch.empty(USES * use.uploaded_bytes, dtype=torch.uint8, device=device)
        self._owed: list[tuple[Tensor, Tensor]] = []
        self.checks = 0  # that have been captured so far
        self._draws = HostDraws() if use.draws else None
        self.checks_passed = torch.ones((), dtype=torch.bool, device=device) if use.checks_arguments else None

    def start_checks(self) -> None:
        if self.checks_passed is not None:
            self.checks_passed.fill_(True)

    def draw_again(self) -> None:
        if self._draws:
            self._draws.draw_again()

    @contextlib.contextmanager
    def capturing(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self._use.tests_for_causal_mask:
                stack.enter_context(skipping_causal_test())
            if self._draws:  # compiled code would compute from a draw unseen
                for setting in (all_eager(), thread.having(eager_only=True), torch.random.fork_rng([])):
                    stack.enter_context(setting)
            if self._use.uploaded_bytes or self._use.checks_arguments or self._draws:
                for part in (torch_private.visible_uploads(), thread.having(host_bypass=self), self):
                    stack.enter_context(part)
            yield

    def upload(self) -> None:
        """After the capture, during which nothing could be copied."""
        with torch_private.unobserved():
            while self._owed:
                target, values = self._owed.pop()
                torch_private.without_version(target).copy_(values)

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        facts, kwargs = op_facts.facts_of(op), kwargs or {}
        with torch_private.unobserved():
            verdict, self._verdict = self._verdict, None
            if (
                self.checks_passed is not None
                and verdict is not None
                and facts.waits(args, kwargs)
                and args[0] is verdict
            ):
                self.checks_passed.logical_and_(verdict)
                self.checks += 1
                return True
            if found := {id(tensor): self._on_gpu(tensor) for tensor in uploads(facts.name, args, kwargs)}:
                args, kwargs = map_operands(lambda tensor: found.get(id(tensor), tensor), args, kwargs)
            if self.checks_passed is not None and facts.name in _ASSERTING:
                place, harmless = _ASSERTING[facts.name]
                safe = args[place].where(self.checks_passed, harmless).to(args[place].dtype)
                args = (*args[:place], safe, *args[place + 1 :])
            result = self._draws.run(facts, args, kwargs) if self._draws else op(*args, **kwargs)
            self._verdict = result if facts.name == torch_private.ARGUMENT_CHECK and result.is_cuda else None
        return result

    def _on_gpu(self, tensor: Tensor) -> Tensor:
        values, start = tensor.clone(), self._taken
        self._taken += room_for(values)
        if self._taken > len(self._memory):
            raise Uncapturable("it copies more from the CPU in some calls than in others")
        target = self._memory[start : self._taken].view(values.dtype).as_strided(values.shape, values.stride())
        self._owed.append((target, values))
        if self._draws and self._draws.lie_in([tensor]):
            self._draws.copy_at_replay(target, tensor)
        return target


@contextlib.contextmanager
def outside_the_bypass() -> Iterator[None]:
    """Around compiled code's guards, which would take the bypass for a change. `inside_the_bypass` resumes it."""
    with torch_private.without_dispatch_mode() if thread.host_bypass else contextlib.nullcontext():
        yield


def inside_the_bypass() -> contextlib.AbstractContextManager:
    return thread.host_bypass or contextlib.nullcontext()
