"""The settings that are worth trying on one script and machine."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from ...common.cores import available_cores
from ...convert.conversion import Converter
from ...recipe import Recipe
from ..measurement import Measurement
from .trials import Batching, Candidate

Values = dict[str, Any]
NO_ENTRY = ""
# Compiling takes several trials' time, even from its cache. Most settings have to prove themselves without.
UNCOMPILED: Values = {"compile": "off"}
NOTABLE_DATA_SHARE = 0.05
PARTS = (2, 4, 8, 16, 32)  # into which a batch may be split inside the step

# Which of the ops that the project names are worth moving. The first set is in fp32 by default at some level.
_WHITE_LIST_OPS = ("softmax", "layer_norm", "sigmoid", "pow")
_BLACK_LIST_OPS = ("softmax", "layer_norm", "matmul", "linear")
_SPELLINGS = {"layer_norm": "layernorm", "matmul": " @ "}
_PLAIN_SETTINGS = (
    "level", "graphs", "compile", "whole_step", "overlap", "channels_last", "cudnn_benchmark", "kernels", "workers",
    "compress_gradients",
)  # fmt: skip


@dataclass(frozen=True)
class Space:
    base: Recipe  # what the user has fixed
    choices: dict[str, list[Any]]  # the first of each is its default
    splits: dict[int, Batching]
    needed: dict[str, list[str]] = field(default_factory=dict)  # by dtype, the black list that diagnoses have found

    @classmethod
    def of(
        cls, base: Recipe, original: Measurement, converter: Converter, splits: dict[int, Batching], *, is_tight: bool
    ) -> "Space":
        """`is_tight`: memory may decide."""
        text = "\n".join(file.text for file in converter.project.files.values()).lower()
        rules = _applicable_rules(base, converter)
        on_gpu, is_stock = original.device != "cpu", converter.is_stock
        dtypes = ["fp16"] if on_gpu and not original.native_bf16 else ["bf16", "fp16"]

        def entries(ops: tuple[str, ...]) -> list[str]:
            used = [op for op in ops if op in text or _SPELLINGS.get(op, op) in text]
            return [op for op in used if op not in base.black_list + base.white_list]

        def switch(rule: str, *, useful: bool = True) -> list[bool]:
            return [True, False] if on_gpu and useful and rule in rules else [False]

        levels = ["O3", "O2", "O1", "O0"] if original.has_adam and "stored-weights" in rules else ["O2", "O1", "O0"]
        # A convolutional network's blocks differ in shape, so compiling them one by one saves no time.
        units = ["whole", "blocks"] if original.has_convolutions else ["blocks", "whole"]
        last_layer = [f"module:{original.last_layer}"] if original.last_layer else []
        parts = [count for count in PARTS if count <= (original.batch_size or PARTS[-1])]
        choices = {
            "level": (["O1", "O0"] if is_stock else levels) if "cast-training" in rules else ["O0"],
            "dtype": dtypes if base.dtype == "auto" else [base.dtype],
            "tf32": switch("tf32", useful=original.native_bf16),
            "graphs": switch("cuda-graphs"),
            "compile": [*(["whole"] if is_stock else units), "off"] if on_gpu and "compile" in rules else ["off"],
            "whole_step": switch("whole-step"),
            "overlap": switch("overlapped-copies"),
            "channels_last": switch("convolutions", useful=original.has_convolutions and not is_stock),
            "cudnn_benchmark": switch("convolutions", useful=original.has_convolutions),
            "kernels": ["autohalf", "torch"] if on_gpu and not converter.plain else ["auto"],
            "workers": _worker_choices(original) if "loader-workers" in rules else [None],
            "compress_gradients": [False, True] if original.ranks > 1 and "ddp" in rules else [False],
            "accumulation": [original.passes_per_step, *splits],
            "micro_batches": [1, *parts] if is_tight and {"batch-split", "cast-training"} <= rules else [1],
            "black": [NO_ENTRY, *entries(_BLACK_LIST_OPS), *last_layer] if "precision-lists" in rules else [NO_ENTRY],
            "white": [NO_ENTRY, *entries(_WHITE_LIST_OPS)] if "precision-lists" in rules else [NO_ENTRY],
        }
        return cls(base, choices, splits)  # type: ignore[arg-type]

    def defaults(self) -> Values:
        return {name: options[0] for name, options in self.choices.items()}

    def holds(self, values: Values) -> bool:
        return all(value in self.choices.get(name, ()) for name, value in values.items())

    def candidate(self, values: Values) -> Candidate:
        """Settings that a level makes meaningless are dropped, so that equal programs compare equal."""
        settings = {name: values[name] for name in _PLAIN_SETTINGS}
        if values["micro_batches"] > 1:
            settings |= {"graphs": False, "compile": "off", "micro_batches": values["micro_batches"]}
        if not settings["graphs"] and settings["compile"] != "whole":
            settings["whole_step"] = False
        lacks_o3 = values["dtype"] == "fp16" or values["kernels"] == "torch" or values["micro_batches"] > 1
        if settings["level"] == "O3" and lacks_o3:
            settings["level"] = "O2"
        if settings["level"] == "O0":
            settings |= {"dtype": "auto", "tf32": values["tf32"], "black_list": (), "white_list": ()}
            settings |= {"channels_last": False, "compile": "off" if settings["compile"] == "off" else "whole"}
        else:
            black = (*self.base.black_list, *self.needed.get(values["dtype"], ()), *filter(None, [values["black"]]))
            white = [values["white"]] if values["white"] not in (NO_ENTRY, *black) else []
            settings |= {"dtype": values["dtype"], "black_list": black, "white_list": (*self.base.white_list, *white)}
        return Candidate(
            dataclasses.replace(self.base, **settings), self.splits.get(values["accumulation"], Batching())
        )

    def usually_fastest(self) -> Values:
        return self.defaults() | {"accumulation": min(self.choices["accumulation"])}

    def changes(self) -> list[Values]:
        """To try one at a time on the best recipe so far, the weightiest first."""
        changes: list[Values] = [{"accumulation": self.choices["accumulation"][0]}, {"compress_gradients": True}]
        changes += [{"workers": count} for count in self.choices["workers"][1:]]
        plain: list[Values] = [{"graphs": False}, {"cudnn_benchmark": False}, {"level": "O2"}]
        plain += [{"channels_last": False}, {"kernels": "torch"}, {"level": "O1"}, {"level": "O0"}, {"dtype": "fp16"}]
        plain += [{"white": op} for op in self.choices["white"][1:3]]
        return list(filter(self.holds, changes + [UNCOMPILED | change for change in plain]))

    def leaner(self, values: Values, excess: float) -> Values | None:
        """The cheapest change that may bring the peak down by this factor."""
        passes = values["accumulation"]
        if more := [count for count in sorted(self.choices["accumulation"]) if count > passes]:
            return values | {"accumulation": next((count for count in more if count >= excess * passes), more[-1])}
        if values["graphs"] and values["micro_batches"] == 1:
            return values | {"graphs": False}  # a graph holds on to its own memory
        parts = [count for count in self.choices["micro_batches"] if count > values["micro_batches"]]
        wanted = excess * values["micro_batches"]
        return values | {"micro_batches": next((n for n in parts if n >= wanted), parts[-1])} if parts else None


def _applicable_rules(base: Recipe, converter: Converter) -> frozenset[str]:
    """Without those that would change nothing in this project, whatever a trial asks for."""
    settings = {"level": "O3", "dtype": "bf16", "graphs": True, "whole_step": True, "overlap": True, "compile": "whole"}
    conversion = converter.convert(dataclasses.replace(base, **settings))  # type: ignore[arg-type]
    applied = {note.rule for note in conversion.notes if note.applied}
    idle = {"stored-weights", "whole-step", "overlapped-copies", "cuda-graphs", "compile"} - applied
    if "framework-options" in applied and conversion.recipe.compile != "off":
        idle.discard("compile")
    if conversion.recipe.level == "O0" or (converter.is_stock and not applied & {"cast-training", "framework-options"}):
        idle |= {"cast-training", "precision-lists"}
    return converter.rules - idle - ({"precision-lists", "batch-split", "ddp"} if converter.is_stock else set())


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
