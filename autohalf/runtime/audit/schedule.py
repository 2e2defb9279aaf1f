"""When audits are due: early, when most faults show, and then at least every thousand calls."""

import contextlib
from collections.abc import Iterator

import torch

from ..core.state import runtime
from ..core.thread_state import thread

# Not round numbers, so that a model that is called two, three or four times a step is audited in each of its roles.
EARLY_CALLS = (1, 8, 30, 259)
LONGEST_INTERVAL = 997
MAX_RETRIES = 2
NOTABLE_BYTES = 1 << 27


class Schedule:
    def __init__(self, first: int = EARLY_CALLS[0]) -> None:
        self.last_passed = 0  # the number of calls before the latest audit that found nothing
        self._next, self._retries = first, 0

    def is_due(self, calls: int) -> bool:
        return calls >= self._next and may_audit()

    def passed(self, calls: int) -> None:
        self.last_passed = calls
        self._advance(calls)

    def was_impossible(self, calls: int) -> bool:
        """Whether it is worth telling. A model may print only now and then, so the next calls are tried first."""
        self._retries += 1
        if self._retries <= MAX_RETRIES:
            return False
        self._advance(calls)
        return True

    def affected(self, calls: int) -> tuple[int, int]:
        """The steps, counted from 1, since the last audit that passed."""
        return min(self.last_passed + 1, max(1, calls)), max(1, calls)

    def _advance(self, calls: int) -> None:
        self._next, self._retries = next((due for due in EARLY_CALLS if due > calls), calls + LONGEST_INTERVAL), 0


@contextlib.contextmanager
def giving_memory_back() -> Iterator[None]:
    """An audit cannot use the memory of CUDA graphs, and what it takes beside them would otherwise stay reserved."""
    before = torch.cuda.memory_reserved() if torch.cuda.is_initialized() else None
    yield
    if before is not None and torch.cuda.memory_reserved() > before + NOTABLE_BYTES:
        torch.cuda.empty_cache()


def may_audit() -> bool:
    return bool(runtime.recipe and runtime.recipe.audit) and thread.in_own_call
