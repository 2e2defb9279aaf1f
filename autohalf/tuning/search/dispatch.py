"""Runs a study's trials, on one card or on several side by side, until the ledger has them all."""

import threading
import time
from collections.abc import Iterator

from ...common.errors import CommandError
from ..candidates.trials import Candidate
from ..storage.ledger import Entry, Ledger
from .budget import OutOfTime
from .finals import Finals
from .study import Study

POLL_S = 0.5


class Dispatch:
    def __init__(self, study: Study, ledger: Ledger) -> None:
        self._study, self._ledger, self._search = study, ledger, study.new_search()
        self._lock = threading.Lock()
        self._known: set[int] = set()
        self._set_aside: list[Entry] = []
        self._failure: BaseException | None = None
        self.is_exhausted = self.is_out_of_time = False

    def why_exhausted(self) -> list[str]:
        return self._search.limits()

    def run(self) -> None:
        first, *others = self._study.runner.cards
        # Daemons: on Ctrl-C the tuner just exits, which ends every trial.
        threads = [threading.Thread(target=self._work_beside, args=(card,), daemon=True) for card in others]
        for thread in threads:
            thread.start()
        self._work_beside(first)
        for thread in threads if not isinstance(self._failure, KeyboardInterrupt) else ():
            thread.join()
        if self._failure:
            raise self._failure
        self._absorbed()  # what was finished after a card ran out of time
        self._study.trials.sort(key=lambda trial: trial.number)

    def _work_beside(self, card: str | None) -> None:
        try:
            self._study.runner.place.card = card
            while entry := self._next():
                self._study.expect(self._upcoming(entry))
                if self._is_better_put_off(entry):
                    self._keep_aside([*self._set_aside, entry])
                    continue
                self._keep_aside([other for other in self._set_aside if other is not entry])
                trial = self._study.try_out(entry.number, entry.candidate, entry.values)
                found, expected = trial.measurement.device, self._study.reference.measurement.device
                if trial.step_ms and found != expected and card is not None:
                    raise CommandError(
                        f"card {card} ({found}) differs from the first ({expected}); leave it out of --gpus"
                    )
                with self._lock:
                    self._ledger.complete(entry, trial)
        except OutOfTime:
            self.is_out_of_time = True
        except BaseException as error:
            self._failure = self._failure or error

    def _is_better_put_off(self, entry: Entry) -> bool:
        """Then the next trials run while it compiles. A time budget could end before its turn came again."""
        study = self._study
        has_room = len(self._set_aside) < study.runner.head_starts.room // 2
        if entry in self._set_aside or not has_room or study.request.time_budget:
            return False
        return self._search.can_wait(entry.values) and study.is_still_starting(entry.candidate)

    def _keep_aside(self, entries: list[Entry]) -> None:
        self._set_aside, self._study.set_aside = entries, [entry.candidate for entry in entries]

    def _last_resort(self) -> Entry:
        """Of those set aside, when nothing else is left. The stock recipe seldom wins, so the finals need not wait."""
        entry = min(self._set_aside, key=lambda entry: entry.candidate.is_stock)
        if entry.candidate.is_stock:
            self._study.trials.sort(key=lambda trial: trial.number)
            Finals(self._study).begin()
        return entry

    def _upcoming(self, entry: Entry) -> Iterator[Candidate]:
        if entry not in self._set_aside:
            yield entry.candidate
        yield from self._search.forecast(
            entry.candidate, entry.values, self._ledger.count - len(self._ledger.entries())
        )
        yield from Finals(self._study).forecast()

    def _next(self) -> Entry | None:
        """Waits while others' trials run: one of them may die, or call for a follow-up."""
        while self._failure is None and not self.is_out_of_time:
            with self._lock:
                entries = self._absorbed()
                has_room = len(entries) < self._ledger.count
                if has_room or not all(entry.trial for entry in entries):
                    self._study.require_time_for_a_trial()
                if ready := [e for e in self._set_aside if not self._study.is_still_starting(e.candidate)]:
                    return ready[0]
                if has_room and (asked := self._ledger.abandoned() or self._search.ask()):
                    if entry := self._ledger.claim(*asked):
                        return entry
                    continue
                if self._set_aside:
                    return self._last_resort()
                if all(entry.trial for entry in entries):
                    self.is_exhausted = has_room
                    return None
            time.sleep(POLL_S)
        return None

    def _absorbed(self) -> list[Entry]:
        entries = self._ledger.entries()
        for entry in entries:
            if entry.trial is None:
                self._search.exclude(entry.candidate)
            elif entry.number not in self._known:
                self._known.add(entry.number)
                entry.trial.number = entry.number
                self._study.add(entry.trial, self._search)
        return entries
