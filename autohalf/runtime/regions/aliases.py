"""Arguments that a call's code also reaches by itself, as a global or an attribute. torch.compile sees two objects."""

import contextlib
import enum

from torch import Tensor

from ..python_state.object_kinds import is_inert
from ..python_state.snapshot import Snapshot
from ..python_state.trial_runs import NoTrial, TrialRuns, without_saved_tensors
from .call import Call
from .structure import containers_in


class Aliases:
    def __init__(self) -> None:
        self._known: set[int] = set()  # by id, so that no model is kept alive. One that is reused only costs speed
        self._compiled_for: dict[int, int] | None = None

    def learn(self, call: Call, trials: TrialRuns) -> str | None:
        """From a trial run that has been made. Returns what rules compiling out."""
        given = set(map(id, containers_in((call.args, call.kwargs))))
        reached = Snapshot([*call.modules, *call.context], trials.watcher.snapshot.reads).objects
        if self._compiled_for is None:
            self._known = {key for key, item in reached.items() if _is_unguarded(item)}
            self._compiled_for = self._among_arguments(call)
        if given.isdisjoint(reached):
            return None
        own = TrialRuns(call.roots, judges_ops=False)
        with contextlib.suppress(NoTrial):
            without_saved_tensors(own, call.run)  # other trial runs are given copies
        changed = (change.place.label for change in own.changes if id(change.place.target) in given)
        return next((f"it changes `{name}`, which it is given and also knows by itself" for name in changed), None)

    def differ_in(self, call: Call) -> bool:
        """Compiled code has no guard on the answer to `argument is known_object`."""
        return self._compiled_for is not None and self._among_arguments(call) != self._compiled_for

    def _among_arguments(self, call: Call) -> dict[int, int]:
        return {place: id(leaf) for place, leaf in enumerate(call.flat[0]) if id(leaf) in self._known}


def _is_unguarded(item: object) -> bool:
    return not (isinstance(item, Tensor | enum.Enum) or callable(item) or is_inert(item))
