"""Notices that `adapt` is still timing a model's forms. Steps say nothing about the real run until it has chosen."""

from collections.abc import Callable
from typing import Any

from ...common.after_import import patch_after_import
from ..measurement import Measurement


class Races:
    def __init__(self, found: Measurement) -> None:
        self._found, self._is_running = found, False
        # Importing it here would bring the runtime, which the original must run without.
        patch_after_import("autohalf.runtime.executors.adaptive", "Race.count_call", self._on_call)

    def _on_call(self, original: Callable[..., Any], race: Any) -> None:
        self._is_running = self._found.has_raced = True
        original(race)

    def ran_since_asked(self) -> bool:
        was_running, self._is_running = self._is_running, False
        return was_running
