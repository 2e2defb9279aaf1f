"""A study that several tuners share through Optuna's database storage."""

import contextlib
import dataclasses
import hashlib
import json
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

import optuna
import sqlalchemy
from optuna.trial import FrozenTrial, TrialState

from ...common.errors import CommandError, UnusableInput
from ...common.passwords import without_passwords
from ..candidates.space import Values
from ..candidates.trials import Candidate, Trial
from .ledger import Entry, Ledger
from .store import FORMAT_VERSION, RESUMABLE_FORMATS, Store

Result = TypeVar("Result")

HEARTBEAT_S, SILENT_S = 5.0, 60.0
RETRY_PAUSES_S = (0.5, 1.0, 2.0, 4.0)  # workers that start together also collide in making the tables
CONNECT_TIMEOUT_S = 10
_NAMING = ("script", "args", "settings", "rules", "plain", "ranks", "pinned", "command")
_OWN_TO_A_MACHINE = ("limits", "python")


class Database:
    def __init__(self, url: str) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self.shown = without_passwords(url)
        try:
            parsed = sqlalchemy.make_url(url)
        except (sqlalchemy.exc.ArgumentError, ValueError):
            raise UnusableInput("--storage needs a URL such as postgresql://USER@HOST/DATABASE") from None
        if "@" in (parsed.host or ""):
            raise UnusableInput("write an @ in the password of --storage as %40")
        self._secrets = [str(parsed.password)] if parsed.password else []
        # psycopg 3 is the driver that `autohalf[postgresql]` brings.
        parsed = (
            parsed.set(drivername="postgresql+psycopg") if parsed.drivername in ("postgresql", "postgres") else parsed
        )
        timeout = {} if parsed.get_backend_name() == "sqlite" else {"connect_timeout": CONNECT_TIMEOUT_S}
        options, address = (
            {"pool_pre_ping": True, "connect_args": timeout},
            parsed.render_as_string(hide_password=False),
        )
        self.storage = self.attempt(lambda: optuna.storages.RDBStorage(address, engine_kwargs=options))

    def attempt(self, action: Callable[[], Result]) -> Result:
        for pause in (*RETRY_PAUSES_S, None):
            try:
                return action()
            except (ImportError, sqlalchemy.exc.NoSuchModuleError) as error:
                missing = self._cause(error)
                raise CommandError(
                    f"{self.shown} needs a driver ({missing}); for PostgreSQL, install psycopg"
                ) from None
            except (sqlalchemy.exc.SQLAlchemyError, optuna.exceptions.StorageInternalError, AssertionError) as error:
                if pause is None:
                    raise CommandError(
                        f"the database {self.shown} cannot be used: {self._cause(error)}. Finished trials are kept in "
                        ".autohalf/, and the same command hands them in once it is back"
                    ) from None
                time.sleep(pause)
        raise AssertionError

    def _cause(self, error: BaseException) -> str:
        while error.__cause__:
            error = error.__cause__
        text = without_passwords(str(error).strip().partition("\n")[0])
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return text


class SharedLedger(Ledger):
    """A running trial's worker counts up in the database. Each watcher times a silence by its own clock.

    Optuna's heartbeats do not fit. Only `Study.optimize` sends them, so the thread would stay. `fail_stale_trials`
    passes over a trial that has none, so a study would wait forever for one that a worker left before its first beat,
    or that an earlier release left.
    """

    def __init__(
        self, database: Database, name: str | None, identity: dict[str, Any], store: Store, count: int
    ) -> None:
        self.store, self.count = store, count
        self._attempt, self._storage = database.attempt, database.storage
        naming = json.dumps([identity[part] for part in _NAMING if part in identity])
        self.name = name or f"autohalf-{hashlib.sha256(naming.encode()).hexdigest()[:12]}"
        self._study = self._attempt(
            lambda: self._join({k: v for k, v in identity.items() if k not in _OWN_TO_A_MACHINE})
        )
        self._heard: dict[int, tuple[int, float]] = {}
        self._finished: dict[int, Entry] = {}
        self._running: set[int] = set()
        self._stopped = threading.Event()
        self._hand_in_kept()
        threading.Thread(target=self._beat, daemon=True).start()

    def _join(self, identity: dict[str, Any]) -> int:
        with contextlib.suppress(optuna.exceptions.DuplicatedStudyError):
            made = self._storage.create_new_study([optuna.study.StudyDirection.MINIMIZE], self.name)
            self._storage.set_study_user_attr(made, "autohalf", {"format": FORMAT_VERSION, "identity": identity})
        study = self._storage.get_study_id_from_name(self.name)
        for pause in RETRY_PAUSES_S:  # its maker may be between the two calls above
            if stated := self._storage.get_study_user_attrs(study).get("autohalf"):
                break
            time.sleep(pause)
        if not stated or stated["format"] not in RESUMABLE_FORMATS:
            raise CommandError(f"the study {self.name} is not one of this autohalf's; choose another --study-name")
        parts = dict.fromkeys([*identity, *stated["identity"]])
        if differing := [part for part in parts if stated["identity"].get(part) != identity.get(part)]:
            raise CommandError(
                f"this worker differs from the study {self.name} in: {', '.join(differing)}. Its trials would not be "
                "comparable; --study-name starts another study"
            )
        return study

    def _trials(self) -> list[FrozenTrial]:
        return self._attempt(lambda: self._storage.get_all_trials(self._study, deepcopy=False))

    def _change(
        self, number: int, state: TrialState | None = None, score: float | None = None, **attributes: Any
    ) -> None:
        def change() -> None:
            # Another worker has then given the trial up, or finished it.
            with contextlib.suppress(optuna.exceptions.UpdateFinishedTrialError):
                trial = self._storage.get_trial_id_from_study_id_trial_number(self._study, number - 1)
                for name, value in attributes.items():
                    self._storage.set_trial_user_attr(trial, name, value)
                if state is not None:
                    self._storage.set_trial_state_values(trial, state, None if score is None else [score])

        self._attempt(change)

    def _beat(self) -> None:
        count = 0
        while not self._stopped.wait(HEARTBEAT_S):
            count += 1
            for number in list(self._running):
                with contextlib.suppress(CommandError):  # the search meets it too, and says so
                    self._change(number, beats=count)

    def _is_silent(self, trial: FrozenTrial) -> bool:
        beats = trial.user_attrs.get("beats", 0)
        if self._heard.get(trial.number, (None,))[0] != beats:
            self._heard[trial.number] = beats, time.monotonic()
        return trial.number + 1 not in self._running and time.monotonic() - self._heard[trial.number][1] > SILENT_S

    def entries(self) -> list[Entry]:
        found = []
        for trial in self._trials():
            if trial.state == TrialState.RUNNING and "result" not in trial.user_attrs and self._is_silent(trial):
                self._change(trial.number + 1, TrialState.FAIL, abandoned=True)
            elif trial.state != TrialState.FAIL:
                found.append(self._finished.get(trial.number) or _entry(trial))
                self._finished |= {trial.number: found[-1]} if found[-1].trial else {}
        return found[: self.count]

    def abandoned(self) -> tuple[Candidate, Values] | None:
        trials = self._trials()
        live = {_entry(trial).candidate for trial in trials if trial.state != TrialState.FAIL}
        left = (_entry(trial) for trial in trials if trial.user_attrs.get("abandoned"))
        return next(((entry.candidate, entry.values) for entry in left if entry.candidate not in live), None)

    def claim(self, candidate: Candidate, values: Values) -> Entry | None:
        """The database numbers trials in one order for all, and of two claims the lower number stands."""
        attributes = {"candidate": dataclasses.asdict(candidate), "values": values}
        template = optuna.trial.create_trial(state=TrialState.RUNNING, user_attrs=attributes)
        made = self._attempt(lambda: self._storage.create_new_trial(self._study, template))
        entry = Entry(self._attempt(lambda: self._storage.get_trial_number_from_id(made)) + 1, candidate, values)
        earlier = [_entry(t).candidate for t in self._trials()[: entry.number - 1] if t.state != TrialState.FAIL]
        if candidate in earlier or len(earlier) >= self.count:
            self._change(entry.number, TrialState.FAIL)
            return None
        self._running.add(entry.number)
        return entry

    def complete(self, entry: Entry, trial: Trial) -> None:
        self.store.keep(entry.number, trial)  # first, in case the database is gone
        stored = trial.stored()
        stored["measurement"] |= {"gradients": {}, "downloads": {}, "inputs": []}
        self._change(entry.number, TrialState.COMPLETE, trial.step_ms or float("inf"), result=stored)
        self._running.discard(entry.number)

    def _hand_in_kept(self) -> None:
        for trial in self.store.kept().values():
            known = next((entry for entry in self.entries() if entry.candidate == trial.candidate), None)
            if (entry := known or self.claim(trial.candidate, trial.values)) and entry.trial is None:
                self.complete(entry, trial)

    def close(self) -> None:
        self._stopped.set()


def _entry(trial: FrozenTrial) -> Entry:
    attributes = trial.user_attrs
    result = Trial.from_stored(attributes["result"]) if "result" in attributes else None
    return Entry(trial.number + 1, Candidate.from_stored(attributes["candidate"]), attributes["values"], result)
