"""Proposes candidates: known good recipes first, then Optuna's, and none twice."""

import dataclasses
import math
import random
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import optuna

from ..conversion import Converter
from ..cores import available_cores
from ..recipe import Recipe
from .batching import batch_splits
from .measurement import Measurement
from .trials import Candidate, Trial

Choices = dict[str, list[Any]]
NO_ENTRY = ""
ASKS_PER_TRIAL = 100
PENALTY = 3.0  # a failed trial counts as this many times the original's time: TPE learns nothing from a FAIL
NOTABLE_DATA_SHARE = 0.05

# Which of the ops that the project names are worth moving. The first set is in fp32 by default at some level.
_WHITE_LIST_OPS = ("softmax", "layer_norm", "sigmoid", "pow")
_BLACK_LIST_OPS = ("softmax", "layer_norm", "matmul", "linear")
_SPELLINGS = {"layer_norm": "layernorm", "matmul": " @ "}
_PLAIN_SETTINGS = (
    "level", "graphs", "compile", "whole_step", "overlap", "channels_last", "cudnn_benchmark", "kernels", "workers",
)  # fmt: skip


@dataclass(frozen=True)
class Space:
    base: Recipe  # what the user has fixed
    choices: Choices  # the first of each is its default
    splits: dict[int, tuple[str, ...]]

    @classmethod
    def of(cls, base: Recipe, original: Measurement, converter: Converter) -> "Space":
        text = "\n".join(file.text for file in converter.project.files.values())
        splits = batch_splits(original, converter.analysis)
        rules = _applicable_rules(base, converter)
        on_gpu = original.device != "cpu"
        dtypes = ["fp16"] if on_gpu and not original.native_bf16 else ["bf16", "fp16"]

        def entries(ops: tuple[str, ...]) -> list[str]:
            used = [op for op in ops if op in text.lower() or _SPELLINGS.get(op, op) in text.lower()]
            return [op for op in used if op not in base.black_list + base.white_list]

        def switch(rule: str, *, useful: bool = True) -> list[bool]:
            return [True, False] if on_gpu and useful and rule in rules else [False]

        levels = ["O3", "O2", "O1", "O0"] if original.has_adam and "stored-weights" in rules else ["O2", "O1", "O0"]
        # A convolutional network's blocks differ in shape, so compiling them one by one saves no time.
        units = ["whole", "blocks"] if original.has_convolutions else ["blocks", "whole"]
        last_layer = [f"module:{original.last_layer}"] if original.last_layer else []
        choices: Choices = {
            "level": levels if "cast-training" in rules else ["O0"],
            "dtype": dtypes if base.dtype == "auto" else [base.dtype],
            "tf32": switch("tf32", useful=original.native_bf16),
            "graphs": switch("cuda-graphs"),
            "compile": [*units, "off"] if on_gpu and "compile" in rules else ["off"],
            "whole_step": switch("whole-step"),
            "overlap": switch("overlapped-copies"),
            "channels_last": switch("convolutions", useful=original.has_convolutions),
            "cudnn_benchmark": switch("convolutions", useful=original.has_convolutions),
            "kernels": ["autohalf", "torch"] if on_gpu else ["auto"],
            "workers": _worker_choices(original) if "loader-workers" in rules else [None],
            "accumulation": [original.passes_per_step, *splits],
            "black": [NO_ENTRY, *entries(_BLACK_LIST_OPS), *last_layer] if "precision-lists" in rules else [NO_ENTRY],
            "white": [NO_ENTRY, *entries(_WHITE_LIST_OPS)] if "precision-lists" in rules else [NO_ENTRY],
        }
        return cls(base, choices, splits)

    def defaults(self) -> dict[str, Any]:
        return {name: options[0] for name, options in self.choices.items()}

    def candidate(self, values: dict[str, Any]) -> Candidate:
        """Settings that a level makes meaningless are dropped, so that equal programs compare equal."""
        recipe = dataclasses.replace(self.base, **{name: values[name] for name in _PLAIN_SETTINGS})
        if not recipe.graphs and recipe.compile != "whole":
            recipe = dataclasses.replace(recipe, whole_step=False)
        if recipe.level == "O3" and (values["dtype"] == "fp16" or recipe.kernels == "torch"):
            recipe = dataclasses.replace(recipe, level="O2")
        if recipe.level == "O0":
            recipe = dataclasses.replace(recipe, dtype="auto", tf32=values["tf32"], black_list=(), white_list=())
            unit = "off" if recipe.compile == "off" else "whole"
            recipe = dataclasses.replace(recipe, channels_last=False, compile=unit)
        else:
            black = [values["black"]] if values["black"] else []
            white = [values["white"]] if values["white"] not in (NO_ENTRY, *black) else []
            lists = {"black_list": (*recipe.black_list, *black), "white_list": (*recipe.white_list, *white)}
            recipe = dataclasses.replace(recipe, dtype=values["dtype"], **lists)  # type: ignore[arg-type]
        return Candidate(recipe, self.splits.get(values["accumulation"], ()))

    def usually_fastest(self) -> dict[str, Any]:
        return self.defaults() | {"accumulation": min(self.choices["accumulation"])}

    def changes(self) -> list[dict[str, Any]]:
        """To try one at a time on the best recipe so far, the weightiest first."""
        # Compiling takes most of a trial's time, so what would compile anew is tried without.
        eager = {"compile": "off"}
        changes: list[dict[str, Any]] = [eager, *({"compile": unit} for unit in self.choices["compile"][1:-1])]
        changes += [{"accumulation": self.choices["accumulation"][0]}, {"whole_step": False}]
        changes += [{"workers": count} for count in self.choices["workers"][1:]]
        changes += [{name: False} for name in ("graphs", "overlap", "cudnn_benchmark")]
        changes += [{"level": "O2"}, eager | {"channels_last": False}, eager | {"kernels": "torch"}]
        changes += [eager | {"level": "O1"}, eager | {"level": "O0"}, eager | {"dtype": "fp16"}]
        return [change for change in changes if all(value in self.choices[name] for name, value in change.items())]


def _applicable_rules(base: Recipe, converter: Converter) -> frozenset[str]:
    """Without those that would change nothing in this project, whatever a trial asks for."""
    settings = {"level": "O3", "graphs": True, "whole_step": True, "overlap": True, "compile": "whole"}
    notes = converter.convert(dataclasses.replace(base, **settings)).notes  # type: ignore[arg-type]
    idle = {"stored-weights", "whole-step", "overlapped-copies", "compile"} - {n.rule for n in notes if n.applied}
    return converter.rules - idle - ({"cast-training"} if converter.analysis.existing_precision else set())


def _worker_choices(original: Measurement) -> list[int | None]:
    # Workers that keep up with the original may not keep up with a step that is several times as fast.
    outruns_workers = original.has_loader_workers and original.device != "cpu"
    if not original.loader_batch_sizes or (original.data_share < NOTABLE_DATA_SHARE and not outruns_workers):
        return [None]
    spare = available_cores() - 1
    counts = sorted({min(spare, count) for count in (12, 8, 4)} - {0}, reverse=True)
    if outruns_workers:
        return [*counts, None]
    # Where loading is cheap in itself, workers cost more than they save.
    return [*counts, 0] if original.data_share * (original.step_ms or 0) > 5 else [None, *counts]


class Search:
    def __init__(self, space: Space, original: Trial, run_steps: int | None = None) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
            sampler = optuna.samplers.TPESampler(n_startup_trials=5, multivariate=True, group=True, seed=0)
        self._study = optuna.create_study(sampler=sampler)
        self._space, self._failure_score = space, math.log(PENALTY * (original.step_ms or 1.0))
        self._seeds = self._known_good(on_gpu=original.measurement.device != "cpu")
        self._latest_to_run: dict[str, Any] = {}
        self._scores: dict[Candidate, float] = {}
        self._asked: dict[Candidate, optuna.Trial] = {}
        self._best: tuple[float, dict[str, Any]] = (math.inf, {})
        self._run_steps = run_steps
        self._random = random.Random(0)

    def _known_good(self, on_gpu: bool) -> Iterator[dict[str, Any]]:
        first = self._space.usually_fastest()
        if not on_gpu:  # most CPUs have no 16-bit arithmetic
            yield first | {"level": "O0"}
        yield first
        for change in self._space.changes():
            yield first | (self._best[1] or self._latest_to_run) | change

    def ask(self) -> Candidate | None:
        """None once the space is used up."""
        new_seeds = (seed for seed in self._seeds if self._space.candidate(seed) not in self._scores)
        for attempt in range(ASKS_PER_TRIAL):
            if seed := next(new_seeds, None) or (attempt >= 3 and self._untried()):
                self._study.enqueue_trial(seed)
            elif attempt >= 3:
                return None
            asked = self._study.ask()
            values = {name: asked.suggest_categorical(name, options) for name, options in self._space.choices.items()}
            if (candidate := self._space.candidate(values)) not in self._scores:
                self._asked[candidate] = asked
                return candidate
            self._study.tell(asked, self._scores[candidate])
        return None

    def _untried(self) -> dict[str, Any] | None:
        """When the sampler keeps repeating itself: the best so far, with as few changes as it takes to be new."""
        choices = self._space.choices
        for attempt in range(5000):
            values = self._space.defaults() | self._best[1]
            for name in self._random.choices(list(choices), k=1 + attempt // 100):
                values[name] = self._random.choice(choices[name])
            if self._space.candidate(values) not in self._scores:
                return values
        return None

    def tell(self, trial: Trial) -> None:
        was_timed = trial.status in ("ok", "pruned") and trial.step_ms
        score = math.log(trial.cost_ms(self._run_steps)) if was_timed else self._failure_score
        self._scores[trial.candidate] = score
        self._study.tell(asked := self._asked.pop(trial.candidate), score)
        if trial.status == "diverged":
            self._latest_to_run = asked.params
        if was_timed and score < self._best[0]:
            self._best = score, asked.params
