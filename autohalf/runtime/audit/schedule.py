"""When audits are due: early, when most faults show, and then at least every thousand calls."""

from ..core.state import runtime
from ..core.thread_state import thread

# Not round numbers, so that a model that is called two, three or four times a step is audited in each of its roles.
EARLY_CALLS = (1, 8, 33, 130, 515)
LONGEST_INTERVAL = 997
MAX_RETRIES = 2


class Schedule:
    def __init__(self) -> None:
        self.last_passed = 0  # the number of calls before the latest audit that found nothing
        self._next, self._retries = EARLY_CALLS[0], 0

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


def may_audit() -> bool:
    return bool(runtime.recipe and runtime.recipe.audit) and not thread.in_trial_run and thread.stand_ins is None
