"""Keeps a capture from copying from the CPU, or waiting for the GPU, where the result is the same without.

All that a call reads is compared before each replay, and it draws no random numbers on the CPU. So a tensor that it
makes there has the same values every time, and is copied to the GPU once. A distribution's check of its arguments
only ever raises, so the graph runs it and reports a failure a step or so later.
"""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..core import torch_private
from ..core.refusals import note
from ..core.tensors import map_operands
from ..core.thread_state import thread
from ..python_state import op_facts
from ..python_state.host_use import HostUse, room_for, uploads
from ..python_state.watcher import skipping_causal_test
from .graph_pool import Uncapturable

USES = 3  # the forward pass, a checkpoint's recomputation and the backward pass may each ask for a tensor


class HostBypass(torch_private.DispatchMode):
    """Of one captured pass. Make it before the capture, and keep it as long as the graphs, which read its memory."""

    def __init__(self, use: HostUse, device: torch.device, name: str) -> None:
        super().__init__()
        self._use, self._taken, self._verdict = use, 0, None
        # Not the graph's own memory, which a replay may use for something else before it needs these values.
        self._memory = torch.empty(USES * use.uploaded_bytes, dtype=torch.uint8, device=device)
        self._owed: list[tuple[Tensor, Tensor]] = []
        self.checks = LateChecks(device, name) if use.checks_arguments else None

    @contextlib.contextmanager
    def capturing(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self._use.tests_for_causal_mask:
                stack.enter_context(skipping_causal_test())
            if self._use.uploaded_bytes or self.checks:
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
            if self.checks and verdict is not None and facts.waits(args, kwargs) and args[0] is verdict:
                self.checks.add(verdict)
                return True
            if found := {id(tensor): self._on_gpu(tensor) for tensor in uploads(facts.name, args, kwargs)}:
                args, kwargs = map_operands(lambda tensor: found.get(id(tensor), tensor), args, kwargs)
            result = op(*args, **kwargs)
            self._verdict = result if facts.name == torch_private.ARGUMENT_CHECK and result.is_cuda else None
        return result

    def _on_gpu(self, tensor: Tensor) -> Tensor:
        values, start = tensor.clone(), self._taken
        self._taken += room_for(values)
        if self._taken > len(self._memory):
            raise Uncapturable("it copies more from the CPU in some calls than in others")
        target = self._memory[start : self._taken].view(values.dtype).as_strided(values.shape, values.stride())
        self._owed.append((target, values))
        return target


@contextlib.contextmanager
def outside_the_bypass() -> Iterator[None]:
    """Around compiled code's guards, which would take the bypass for a change. `inside_the_bypass` resumes it."""
    with torch_private.without_dispatch_mode() if thread.host_bypass else contextlib.nullcontext():
        yield


def inside_the_bypass() -> contextlib.AbstractContextManager:
    return thread.host_bypass or contextlib.nullcontext()


class LateChecks:
    """Whether all checks so far have passed. The graph writes that to pinned memory, so reading it needs no wait."""

    def __init__(self, device: torch.device, name: str) -> None:
        self._passed = torch.ones((), dtype=torch.bool, device=device)
        self._on_host = torch.ones((), dtype=torch.bool, device="cpu", pin_memory=device.type == "cuda")
        self._failure = (
            f"in a recent step, {name} gave a distribution invalid parameters or values, such as NaN. A CUDA graph "
            "reports this late; run with AUTOHALF=off to see where it happens"
        )
        weakref.finalize(self, _note_failure, self._on_host, self._failure)

    def add(self, verdict: Tensor) -> None:
        self._passed.logical_and_(verdict)

    def send(self) -> None:
        self._on_host.copy_(self._passed, non_blocking=True)

    def raise_failure(self) -> None:
        if not self._on_host:
            self._on_host.copy_(self._passed.fill_(True))  # it waits for the replays that are under way
            raise ValueError(self._failure)


def _note_failure(passed: Tensor, failure: str) -> None:
    """For one in the last steps, which no later replay could raise."""
    if not passed:
        note(f"warning: {failure}")
