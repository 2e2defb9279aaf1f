"""Which trials a study has: finished, running, or left behind by a worker that died."""

from dataclasses import dataclass

from ..candidates.space import Values
from ..candidates.trials import Candidate, Trial
from .store import Store


@dataclass
class Entry:
    number: int
    candidate: Candidate
    values: Values
    trial: Trial | None = None  # None while it runs


class Ledger:
    """Of one tuner, in its study's folder.

    Not in Optuna's journal file: a line that a crash has torn spoils that once more is appended, where here it costs
    one trial. A shared study needs these files too, for the trials that finish while its database is gone.
    """

    def __init__(self, store: Store, count: int) -> None:
        self.store, self.count = store, count
        kept = store.kept().items()
        self._entries = {n: Entry(n, trial.candidate, trial.values, trial) for n, trial in kept if n <= count}

    def entries(self) -> list[Entry]:
        return list(self._entries.values())

    def abandoned(self) -> tuple[Candidate, Values] | None:
        return None

    def claim(self, candidate: Candidate, values: Values) -> Entry | None:
        """None if another worker was quicker."""
        number = min(set(range(1, self.count + 1)) - self._entries.keys())
        return self._entries.setdefault(number, Entry(number, candidate, values))

    def complete(self, entry: Entry, trial: Trial) -> None:
        self.store.keep(entry.number, trial)
        entry.trial = trial

    def close(self) -> None:
        pass
