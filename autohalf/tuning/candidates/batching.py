"""Other ways to split the same effective batch, through the script's own flags or constants."""

import ast
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from autohalf_rules import Analysis
from autohalf_rules.constants import named_integers

from ..measurement import Measurement
from .trials import Batching

_ACCUMULATION = re.compile(r"accum|(\b|_)acc(\b|_)|update.?freq|grad.?steps|(\b|_)gas\b", re.IGNORECASE)
_SIZE = re.compile(r"batch|(\b|_)(m?bs|bsz)\b", re.IGNORECASE)
_NOT_TRAINING = re.compile(r"eval|val|test|pred|dev\b|log|print|num_batches|idx|index", re.IGNORECASE)


class Knob(NamedTuple):
    name: str
    value: int
    form: str  # "flag" for `--name 4`, "word" for `name=4`, or a constant's key

    def turned(self, value: int) -> Batching:
        if self.form == "flag":
            return Batching((self.name, str(value)))
        return Batching((f"{self.name}={value}",)) if self.form == "word" else Batching((), ((self.form, value),))

    @property
    def variable(self) -> str:
        return self.name.lstrip("-+").replace("-", "_").rpartition(".")[2]


@dataclass(frozen=True)
class BatchKnobs:
    """Names only nominate a knob. Its value has to match what the original did, and trials check the rest."""

    size: Knob | None = None
    accumulation: Knob | None = None  # None also where it must not be turned
    total: int = 0
    passes: int = 1
    size_is_total: bool = False

    @classmethod
    def of(cls, original: Measurement, arguments: Sequence[str], analysis: Analysis) -> "BatchKnobs":
        micro_batch, passes = original.batch_size or 0, original.passes_per_step
        total, groups = micro_batch * passes, list(_knobs(original, arguments, analysis))
        accumulation = _only(groups, _ACCUMULATION, {passes})
        size = _only(groups, _SIZE, {micro_batch, total, total * original.ranks})
        if not size or not accumulation or original.has_batch_statistics:
            return cls(size, None, total, passes)
        if not _length_is_independent(accumulation, micro_batch in original.loader_batch_sizes, analysis):
            return cls(size, None, total, passes)
        # With one pass a step, the size could mean either. Dividing it by the accumulation shows that it is the total.
        is_total = size.value != micro_batch if passes > 1 else _is_divided(size, accumulation, analysis)
        return cls(size, accumulation, total, passes, is_total)

    def splits(self, most_passes: int) -> dict[int, Batching]:
        """By the number of accumulation steps."""
        found = {}
        for count in range(1, min(self.total, most_passes) + 1):
            if self.size and self.accumulation and self.total % count == 0 and count != self.passes:
                size = Batching() if self.size_is_total else self.size.turned(self.total // count)
                found[count] = _both(self.accumulation.turned(count), size)
        return found

    def grown(self, passes: int, factor: int) -> Batching | None:
        """With `factor` times the samples in a step, in as many passes."""
        if self.size is None:
            return None
        is_split = self.accumulation and passes != self.passes
        size = self.total // passes if is_split and not self.size_is_total else self.size.value
        counted = self.accumulation.turned(passes) if self.accumulation and is_split else Batching()
        return _both(counted, self.size.turned(factor * size), factor)


def _both(first: Batching, second: Batching, factor: int = 1) -> Batching:
    return Batching(first.arguments + second.arguments, first.constants + second.constants, factor)


def _knobs(original: Measurement, arguments: Sequence[str], analysis: Analysis) -> Iterator[list[Knob]]:
    """In groups, from the one that overrides the others."""
    yield [Knob(flag, value, "flag") for flag, value in original.flags.items()]
    given = {}
    for word, following in zip(arguments, [*arguments[1:], ""], strict=False):
        name, sign, value = word.partition("=")
        if (value or following).isdecimal() and (sign or name.startswith("--")):
            given[name] = Knob(name, int(value or following), "word" if sign else "flag")
    yield list(given.values())
    sources = analysis.project.sources.values()
    yield [Knob(found.name, found.value, found.key) for source in sources for found in named_integers(source)]


def _only(groups: list[list[Knob]], pattern: re.Pattern, values: set[int]) -> Knob | None:
    for group in groups:
        named = [knob for knob in group if pattern.search(knob.name) and not _NOT_TRAINING.search(knob.variable)]
        named = [knob for knob in named if pattern is _ACCUMULATION or not _ACCUMULATION.search(knob.name)]
        if fitting := [knob for knob in named if knob.value in values]:
            return fitting[0] if len(fitting) == 1 else None
    return None


def _length_is_independent(accumulation: Knob, batches_come_from_loader: bool, analysis: Analysis) -> bool:
    """A run counted in forward passes would make another number of updates, which no short trial sees."""
    for loop in analysis.training_loops:
        counted = ast.unparse(loop.test if isinstance(loop, ast.While) else loop.iter)  # type: ignore[attr-defined]
        if accumulation.variable in counted or ("range(" in counted and _ACCUMULATION.search(counted)):
            return True
        if "range(" in counted or isinstance(loop, ast.While):
            return False
    return batches_come_from_loader or bool(analysis.drivers)  # the frameworks count updates


def _is_divided(size: Knob, accumulation: Knob, analysis: Analysis) -> bool:
    pattern = re.compile(rf"{re.escape(size.variable)}\s*//?=?\s*[\w.]*{re.escape(accumulation.variable)}")
    return any(pattern.search(source.text) for source in analysis.project.sources.values())
