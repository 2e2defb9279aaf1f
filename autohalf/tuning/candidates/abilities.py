"""What a project lets a recipe do, as the converter judges it from the text."""

import dataclasses
from collections.abc import Hashable
from typing import Any

from autohalf_rules import Note

from ...convert.conversion import Converter
from ...convert.deep_stack import with_deep_stack
from ...convert.fitting import Fitting
from ...recipe import Recipe
from . import stock
from .trials import Candidate

FASTEST: dict[str, Any] = {"level": "O3", "graphs": True, "whole_step": True, "overlap": True, "compile": "whole"}
_NEED_AN_EDIT = {"whole-step", "overlapped-copies"}
_CASTING = {"cast-training", "framework-options"}


class Abilities:
    def __init__(self, converter: Converter, base: Recipe) -> None:
        self.converter, self.shards = converter, base.fsdp
        self._fitted: dict[Recipe, Recipe] = {}
        self._programs: dict[Candidate, Hashable] = {}
        self._fastest = dataclasses.replace(base, dtype="bf16", takeover=True, micro_batches=1, **FASTEST)
        conversion = converter.convert(self._fastest)
        self.declined: list[Note] = [note for note in conversion.notes if not note.applied]
        applied = {note.rule for note in conversion.notes if note.applied}
        idle = (_NEED_AN_EDIT | {"stored-weights", "cuda-graphs", "compile"}) - applied
        if "framework-options" in applied:  # one edit stands for all settings, so the fitting alone can tell
            idle &= _NEED_AN_EDIT
        if converter.plain and "compile" not in idle:  # graphs are a mode of torch.compile there
            idle.discard("cuda-graphs")
        if conversion.recipe.level == "O0" or (converter.is_stock and not applied & _CASTING):
            idle |= {"cast-training", "precision-lists"}
        idle |= {"precision-lists", "batch-split", "ddp"} if converter.is_stock else set()
        self.rules = converter.rules - idle  # without those that would change nothing, whatever a trial asks for

    def fitted(self, recipe: Recipe) -> Recipe:
        """What the converter makes of it."""
        if recipe not in self._fitted:
            analysis, rules, plain = self.converter.analysis, self.converter.rules, self.converter.plain
            self._fitted[recipe] = with_deep_stack(lambda: Fitting(analysis, rules, recipe, plain=plain).recipe)
        return self._fitted[recipe]

    def keeps(self, name: str, value: Any, **others: Any) -> bool:
        """Whether a setting survives in the fastest recipe."""
        return getattr(self.fitted(dataclasses.replace(self._fastest, **others, **{name: value})), name) == value

    def program(self, candidate: Candidate) -> Hashable:
        """Equal for candidates that are the same source. With the runtime, the whole recipe stands in that source."""
        if candidate.recipe is None or not (candidate.is_stock or self.converter.plain):
            return candidate
        if candidate not in self._programs:
            converter = stock.converter(self.converter) if candidate.is_stock else self.converter
            texts = tuple(change.after for change in converter.convert(candidate.recipe).changes)
            self._programs[candidate] = texts, candidate.batching
        return self._programs[candidate]
