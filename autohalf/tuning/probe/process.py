"""What a trial does to each process that may train: protects it, watches it, and reports how it ended."""

import argparse
import functools
import os
import sys
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

from ...common.after_import import after_import, patch, patch_after_import
from ..measurement import Measurement, Plan, own_rank
from ..sandbox import redirect, write_guard
from ..sandbox.shadow import View
from . import services
from .children import Children
from .file_survey import FileSurvey
from .seeds import Seeds

if TYPE_CHECKING:
    from .watcher import Watcher


def protect(plan: Plan) -> View | None:
    """The part of the protection that lies inside a Python process. Returns the copy's view, if there is a copy."""
    return _protect_once(plan.copy, plan.project, tuple(plan.writable))


@functools.cache
def _protect_once(copy: str | None, project: str, writable: tuple[str, ...]) -> View | None:
    view = View(copy, writable) if copy else None
    if view:
        redirect.install(view, project)
        write_guard.refuse_writes_outside(list(writable))
        sys.path_importer_cache.clear()  # it may lead to the project's real files
    services.keep_off()
    return view


class Probe:
    def __init__(self, plan: Plan, found: Measurement) -> None:
        self.plan, self.found, self._process = plan, found, os.getpid()
        view, is_first = protect(plan), not own_rank() and found.seat <= 1
        self._survey = FileSurvey(plan, found, view) if plan.survey and is_first else None
        replays = not own_rank() and found.seat in (0, plan.leader)
        self._seeds = Seeds(plan.seeds if replays else [], found.seeds, found.seat)
        self._watcher: Watcher | None = None
        _note_integer_flags(found)
        Children(self)
        after_import("torch", self._attach)

    def _attach(self, torch: Any) -> None:
        from .watcher import Watcher

        self._watcher = Watcher(self.plan, self.found, self._seeds, self._finish_survey)

    def _finish_survey(self) -> None:
        if self._survey:
            self._survey.finish()

    @property
    def is_here(self) -> bool:
        """False in a fork that is not followed, such as a loader's worker."""
        return os.getpid() == self._process

    @property
    def has_trained(self) -> bool:
        return bool(self._watcher and self._watcher.sites)

    def go_on_in_child(self, seat: int) -> None:
        self._process, self.found.seat = os.getpid(), seat
        self._survey = self._survey if seat == 1 else None
        self._seeds.go_on_in_child(seat, replays=seat == self.plan.leader)
        if self._watcher:
            self._watcher.process = self._process

    def watch(self, work: Callable[[], object], *, must_train: bool) -> None:
        """Ends the process with its measurement. One that need not train and did not ends as it would have."""
        process, failure = os.getpid(), None
        try:
            work()
        except BaseException as error:
            failure = error
        has_failed = failure is not None and not (isinstance(failure, SystemExit) and failure.code in (None, 0))
        # A child's failure is for its parent to judge.
        if not must_train and not self.has_trained and (self.found.seat or not has_failed):
            if failure:
                raise failure
            return
        if failure and not isinstance(failure, SystemExit):
            traceback.print_exception(failure)
        if os.getpid() != process:
            _leave_fork(failure)
        if failure and has_failed:
            self._note_failure(failure)
        if self._watcher:
            self._watcher.finish()
        self.found.deliver(self.plan)

    def _note_failure(self, error: BaseException) -> None:
        if isinstance(error, SystemExit) and self.found.seat and error.__context__:
            error = error.__context__  # mp.spawn turns it into an exit status
            traceback.print_exception(error)
        text = "".join(traceback.format_exception_only(error)).strip()
        if type(error).__name__ == "ProcessRaisedException":
            text = text.splitlines()[-1]  # after the child's traceback
        self.found.error = f"it exited with: {error.code}" if isinstance(error, SystemExit) else text
        lacks_memory = "OutOfMemory" in text.partition(":")[0] or "can't allocate memory" in text
        self.found.out_of_memory = isinstance(error, MemoryError) or lacks_memory


def _leave_fork(failure: BaseException | None) -> NoReturn:
    """A process that the script forked by hand has no result to give."""
    code = failure.code if isinstance(failure, SystemExit) else bool(failure)
    os._exit(code if isinstance(code, int) else bool(code))


def _note_integer_flags(measurement: Measurement) -> None:
    def parse_and_note(parse: Any, parser: argparse.ArgumentParser, *args: Any, **kwargs: Any) -> Any:
        parsed, rest = parse(parser, *args, **kwargs)
        for action in parser._actions:
            value = getattr(parsed, action.dest, None)
            if action.option_strings and action.nargs is None and type(value) is int:
                measurement.flags[max(action.option_strings, key=len)] = value
        return parsed, rest

    def invoke_and_note(invoke: Any, command: Any, context: Any) -> Any:
        for option in command.params:
            if option.param_type_name == "option" and type(value := context.params.get(option.name)) is int:
                measurement.flags[max(option.opts, key=len)] = value
        return invoke(command, context)

    patch(argparse.ArgumentParser, "parse_known_args", parse_and_note)
    patch_after_import("click", "Command.invoke", invoke_and_note)
