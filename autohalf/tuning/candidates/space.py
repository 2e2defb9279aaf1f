"""The settings that are worth trying on one script and machine."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ...common.cores import available_cores
from ...convert.conversion import Converter
from ...recipe import Recipe
from ..measurement import Measurement
from .abilities import Abilities
from .effects import TRACED, settled
from .trials import Batching, Candidate

Values = dict[str, Any]
NO_ENTRY = ""
# Compiling takes several trials' time, even from its cache. Most settings have to prove themselves without.
UNCOMPILED: Values = {"compile": "off"} | dict.fromkeys(TRACED, False)
# What `convert` writes if it is given no setting.
PLAIN_CONVERT: Values = UNCOMPILED | {
    "level": "O1", "graphs": True, "adapt": True, "whole_step": False, "overlap": False, "channels_last": False,
    "cudnn_benchmark": False, "pad_lengths": False, "takeover": False, "workers": None,
}  # fmt: skip
NOTABLE_IDLE_SHARE, MANY_LOGITS = 0.1, 1 << 24
NOTABLE_DATA_SHARE = 0.05
PARTS = (2, 4, 8, 16, 32)  # into which a batch may be split inside the step

# Which of the ops that the project names are worth moving. The first set is in fp32 by default at some level.
_WHITE_LIST_OPS = ("softmax", "layer_norm", "sigmoid", "pow")
_BLACK_LIST_OPS = ("softmax", "layer_norm", "matmul", "linear")
_SPELLINGS = {"layer_norm": "layernorm", "matmul": " @ "}
_PLAIN_SETTINGS = (
    "level", "graphs", "compile", "whole_step", "overlap", "channels_last", "cudnn_benchmark", "kernels", "workers",
    "compress_gradients", "takeover", "pad_lengths", "checkpointing", "micro_batches", "adapt", "fuse_backward",
    *TRACED,
)  # fmt: skip


@dataclass(frozen=True)
class Space:
    base: Recipe  # what the user has fixed
    choices: dict[str, list[Any]]  # the first of each is its default
    splits: dict[int, Batching]
    needed: dict[str, list[str]] = field(default_factory=dict)  # by dtype, the black list that diagnoses have found
    abilities: Abilities | None = None
    pins: Values = field(default_factory=dict)
    casts_itself: bool = False  # the original ran in 16 bits, which only a takeover replaces

    @classmethod
    def of(
        cls,
        base: Recipe,
        original: Measurement,
        converter: Converter,
        splits: dict[int, Batching],
        *,
        is_tight: bool,
        pinned: Sequence[str] = (),
    ) -> "Space":
        """`is_tight`: memory may decide."""
        abilities, pins = Abilities(converter, base), {name: getattr(base, name) for name in pinned}
        choices = _precision_choices(base, original, abilities) | _execution_choices(original, abilities, is_tight)
        choices |= _traced_choices(original, abilities, is_tight)
        choices["accumulation"] = [original.passes_per_step, *splits]
        casts_itself = bool(original.own_dtype) and True in choices["takeover"]
        if "level" in pins:  # which has to apply
            choices["takeover"] = choices["takeover"][:1]
        if pins.get("level") == "O3":
            choices |= {"dtype": choices["dtype"][:1], "kernels": choices["kernels"][:1]}
        if pins.get("level") == "O3" or base.graphs or base.whole_step or base.compile != "off" or base.rewrites_graph:
            choices["micro_batches"] = [1]
        choices |= {name: [value] for name, value in pins.items() if name in choices}
        return cls(base, choices, splits, {}, abilities, pins, casts_itself)

    def defaults(self) -> Values:
        return {name: options[0] for name, options in self.choices.items()}

    def holds(self, values: Values) -> bool:
        return all(value in self.choices.get(name, ()) for name, value in values.items())

    def within(self, values: Values) -> Values:
        """A value that is not among the choices, as when the user has pinned another, gives way to the default."""
        return self.defaults() | {name: value for name, value in values.items() if self.holds({name: value})}

    def candidate(self, values: Values) -> Candidate:
        """With the recipe as the converter will write it, so that equal programs compare equal."""
        settings = {name: values[name] for name in _PLAIN_SETTINGS}
        if values["micro_batches"] > 1:
            settings |= UNCOMPILED | {"graphs": False, "whole_step": False}
        lacks_o3 = values["dtype"] == "fp16" or values["kernels"] == "torch" or values["micro_batches"] > 1
        if settings["level"] == "O3" and lacks_o3:
            settings["level"] = "O2"
        if self.casts_itself and not values["takeover"]:
            settings["level"] = "O0"
        black = (*self.base.black_list, *self.needed.get(values["dtype"], ()), *filter(None, [values["black"]]))
        white = [values["white"]] if values["white"] not in (NO_ENTRY, *black) else []
        settings |= {"dtype": values["dtype"], "black_list": black, "white_list": (*self.base.white_list, *white)}
        recipe = self._fitted(settled(dataclasses.replace(self.base, **settings | self.pins)))
        tf32: Values = {"tf32": values["tf32"] and recipe.level == "O0"}  # other levels leave few products in fp32
        recipe = self._fitted(dataclasses.replace(settled(recipe), **tf32 | self.pins))
        return Candidate(recipe, self.splits.get(values["accumulation"], Batching()))

    def _fitted(self, recipe: Recipe) -> Recipe:
        return self.abilities.fitted(recipe) if self.abilities else recipe

    def usually_fastest(self) -> Values:
        return self.defaults() | {"accumulation": min(self.choices["accumulation"])}

    def changes(self) -> list[Values]:
        """To try one at a time on the best recipe so far, the weightiest first."""
        changes: list[Values] = [{"accumulation": self.choices["accumulation"][0]}, {"compress_gradients": True}]
        if self.holds({"compress_gradients": True}):  # several ranks, whose exchange overlaps only without a graph
            changes.append({"graphs": False})
        changes += [{"workers": count} for count in self.choices["workers"][1:]]
        plain: list[Values] = [{"pad_lengths": False}, {"graphs": False}, {"cudnn_benchmark": False}, {"level": "O2"}]
        plain += [{"channels_last": False}, {"kernels": "torch"}, {"level": "O1"}, {"level": "O0"}, {"dtype": "fp16"}]
        plain += [{"white": op} for op in self.choices["white"][1:3]]
        uncompiled = [UNCOMPILED | change for change in plain if self.holds(change)]
        return [*filter(self.holds, changes), *uncompiled, *filter(self.holds, [{"fuse_backward": False}])]

    def leaner(self, values: Values, excess: float, *, may_chunk: bool = True) -> Values | None:
        """The cheapest change that may bring the peak down by this factor."""
        if may_chunk and not values["chunk_loss"] and values["micro_batches"] == 1 and self.holds({"chunk_loss": True}):
            return values | {"chunk_loss": True}
        passes = values["accumulation"]
        if more := [count for count in sorted(self.choices["accumulation"]) if count > passes]:
            return values | {"accumulation": next((count for count in more if count >= excess * passes), more[-1])}
        if not values["checkpointing"] and self.holds({"checkpointing": True}):
            return values | {"checkpointing": True}
        if values["graphs"] and values["micro_batches"] == 1 and self.holds({"graphs": False}):
            return values | {"graphs": False}  # a graph holds on to its own memory
        parts = [count for count in self.choices["micro_batches"] if count > values["micro_batches"]]
        wanted = excess * values["micro_batches"]
        return values | {"micro_batches": next((n for n in parts if n >= wanted), parts[-1])} if parts else None


def _precision_choices(base: Recipe, original: Measurement, abilities: Abilities) -> dict[str, list[Any]]:
    converter, rules = abilities.converter, abilities.rules
    text = "\n".join(file.text for file in converter.project.files.values()).lower()

    def entries(ops: tuple[str, ...]) -> list[str]:
        used = [op for op in ops if op in text or _SPELLINGS.get(op, op) in text]
        return [op for op in used if op not in base.black_list + base.white_list]

    levels = ["O3", "O2", "O1"] if original.has_adam and "stored-weights" in rules else ["O2", "O1"]
    levels = [level for level in levels if "cast-training" in rules and abilities.keeps("level", level)]
    dtypes = ["fp16"] if original.on_cuda and not original.native_bf16 else ["bf16", "fp16"]
    has_own = bool(original.own_dtype and converter.analysis.existing_precision)
    may_take_over = levels and abilities.keeps("takeover", True)
    needs_takeover = may_take_over and (has_own or not abilities.keeps("level", levels[0], takeover=False))
    last_layer = [f"module:{original.last_layer}"] if original.last_layer else []
    has_lists = "precision-lists" in rules
    return {
        "level": [*levels, "O0"],
        "dtype": dtypes if base.dtype == "auto" else [base.dtype],
        "takeover": [True, False] if needs_takeover else [False],
        "tf32": [True, False] if original.on_cuda and original.native_bf16 and "tf32" in rules else [False],
        "black": [NO_ENTRY, *entries(_BLACK_LIST_OPS), *last_layer] if has_lists else [NO_ENTRY],
        "white": [NO_ENTRY, *entries(_WHITE_LIST_OPS)] if has_lists else [NO_ENTRY],
    }


def _execution_choices(original: Measurement, abilities: Abilities, is_tight: bool) -> dict[str, list[Any]]:
    rules, on_gpu, is_stock = abilities.rules, original.on_cuda, abilities.converter.is_stock

    def switch(name: str, is_useful: bool) -> list[bool]:
        return [True, False] if on_gpu and is_useful and abilities.keeps(name, True) else [False]

    # A convolutional network's blocks differ in shape, so compiling them one by one saves no time.
    units = ["whole"] if is_stock else ["whole", "blocks"] if original.has_convolutions else ["blocks", "whole"]
    units = [unit for unit in units if on_gpu and "compile" in rules and abilities.keeps("compile", unit)]
    may_vary = original.lengths_vary or not original.loader_batch_sizes  # only a loader's batches are looked at
    may_split = is_tight and not abilities.shards
    parts = [count for count in PARTS if count <= (original.batch_size or PARTS[-1])]
    return {
        "graphs": switch("graphs", "cuda-graphs" in rules),
        "compile": [*units, "off"],
        "fuse_backward": [True, False] if units and not is_stock and not abilities.converter.plain else [True],
        "whole_step": switch("whole_step", "whole-step" in rules),
        "overlap": switch("overlap", "overlapped-copies" in rules),
        "channels_last": switch("channels_last", original.has_convolutions),
        "cudnn_benchmark": switch("cudnn_benchmark", original.has_convolutions),
        "pad_lengths": switch("pad_lengths", not is_stock and may_vary and _may_take_tokens(abilities.converter)),
        "adapt": switch("adapt", not is_stock and original.ranks == 1)[::-1],
        "checkpointing": [True, False] if on_gpu and not is_stock else [True],
        "kernels": ["autohalf", "torch"] if on_gpu and not abilities.converter.plain else ["auto"],
        "workers": _worker_choices(original) if "loader-workers" in rules else [None],
        "compress_gradients": [False, True] if original.ranks > 1 and "ddp" in rules else [False],
        "micro_batches": [1, *parts] if may_split and {"batch-split", "cast-training"} <= rules else [1],
    }


def _traced_choices(original: Measurement, abilities: Abilities, is_tight: bool) -> dict[str, list[Any]]:
    """Only the first batch was looked at, which may have had no padding by chance."""
    may_trace = original.on_cuda and original.has_embeddings and "compile" in abilities.rules
    idle, logits = original.idle_share, original.logit_count
    is_useful = {
        "unpad": idle is None or idle >= NOTABLE_IDLE_SHARE or original.lengths_vary,
        "chunk_loss": is_tight if logits is None else logits * original.passes_per_step >= MANY_LOGITS,
    }
    return {
        name: [False, True] if may_trace and is_useful[name] and abilities.keeps(name, True) else [False]
        for name in TRACED
    }


def _may_take_tokens(converter: Converter) -> bool:
    packages, files = converter.project.packages, converter.project.files.values()
    return not packages.isdisjoint(("transformers", "trl")) or any("input_ids" in file.text for file in files)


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
