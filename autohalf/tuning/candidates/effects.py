"""Which settings of a recipe really applied in a trial, by what its process counted."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from ...recipe import Recipe
from ...runtime.core.activity import Event
from ..measurement import Measurement

_MEANINGLESS_IN_FP32: dict[str, Any] = {
    "dtype": "auto", "black_list": (), "white_list": (), "channels_last": False, "takeover": False, "loss_scale": None
}  # fmt: skip
TRACED = ("unpad", "chunk_loss")  # each has the whole model traced, which takes as long as compiling


def counted(measured: Measurement, *events: Event) -> int:
    return sum(measured.runtime.get("events", {}).get(event.value, 0) for event in events)


def replays(measured: Measurement) -> int:
    """Those of a graph that was given up before the timed steps do not count."""
    return counted(measured, Event.GRAPH_REPLAY) if measured.timed_replays is None else measured.timed_replays


def idle_settings(recipe: Recipe, measured: Measurement, original: Measurement) -> dict[str, Any]:
    """Those that were asked for and did not apply, each with the value that it ran as."""
    if measured.is_configured is None:
        return {}
    # Without the runtime, and under some frameworks, the level is torch's autocast.
    is_cast = measured.runtime_dtype or (measured.own_dtype and measured.own_dtype != original.own_dtype)
    ran: dict[str, Any] = {} if is_cast or not measured.is_configured and measured.own_dtype else {"level": "O0"}
    if not measured.is_configured:
        ran |= {} if measured.is_compiled else {"compile": "off", "graphs": False}
    else:
        ran |= {"level": "O2"} if is_cast and recipe.level == "O3" and not counted(measured, Event.BF16_WEIGHT) else {}
        ran |= {} if replays(measured) else {"graphs": False}
        is_compiled = counted(measured, Event.COMPILATION) or (measured.is_compiled and not original.is_compiled)
        ran |= {} if is_compiled else {"compile": "off"}
        ran |= {} if counted(measured, Event.UNPADDED_BATCH) else {"unpad": False}
        ran |= {} if counted(measured, Event.CHUNKED_LOSS) else {"chunk_loss": False}
        ran |= {} if counted(measured, Event.FLOAT8) else {"float8": False}
        ran |= {} if measured.has_raced else {"adapt": False}
        ran |= {} if counted(measured, Event.SPLIT_BATCH) else {"micro_batches": 1}
        ran |= {} if counted(measured, Event.PADDED_BATCH) else {"pad_lengths": False}
        ran |= {} if counted(measured, Event.CHECKPOINT_OFF) else {"checkpointing": True}
    return {name: value for name, value in ran.items() if getattr(recipe, name) != value}


def settled(recipe: Recipe) -> Recipe:
    """Without the settings that others make meaningless, so that equal programs compare equal."""
    dropped = dict(_MEANINGLESS_IN_FP32) if recipe.level == "O0" else {}
    if not (recipe.graphs or recipe.rewrites_graph):
        dropped |= {} if recipe.compile == "whole" else {"whole_step": False}
        dropped |= {} if recipe.compile != "off" else {"pad_lengths": False}
    dropped |= {} if recipe.compile == "off" and recipe.micro_batches == 1 else {"adapt": False}
    dropped |= {"fuse_backward": True} if recipe.compile == "off" or recipe.kernels == "torch" else {}
    return dataclasses.replace(recipe, **dropped)


def as_it_ran(recipe: Recipe, idle: Mapping[str, Any]) -> Recipe:
    return settled(dataclasses.replace(recipe, **idle)) if idle else recipe


def runs_alike(other: Recipe, asked: Recipe, idle: Mapping[str, Any]) -> bool:
    """Whether `other` would run as `asked` did: it differs only in settings that were seen not to apply."""
    alike = {name: value for name, value in idle.items() if getattr(other, name) == getattr(asked, name)}
    if idle.get("level") == "O0":
        alike.pop("level", None)
        alike |= {"level": "O0"} if (other.dtype, other.takeover) == (asked.dtype, asked.takeover) else {}
    # These may get a path accepted that was refused without them.
    is_bolder = other.whole_step > asked.whole_step or other.pad_lengths > asked.pad_lengths
    return not is_bolder and settled(dataclasses.replace(other, **alike)) == settled(as_it_ran(asked, idle))


def idle_words(asked: Recipe, idle: Mapping[str, Any]) -> list[str]:
    values = {name: getattr(asked, name) for name in idle}
    return [
        value if name == "level" else name if value is True else f"{name}={value}" for name, value in values.items()
    ]


def stock_parts(recipe: Recipe, measured: Measurement) -> str:
    """Those that ran, or of a run that made no step, those that were asked for."""
    is_known = measured.is_configured is not None
    dtype = measured.own_dtype if is_known else recipe.level != "O0" and recipe.dtype
    parts = [f"{dtype} autocast"] if dtype else []
    parts += ["fused optimizer"] if measured.has_fused_optimizer else []
    if measured.is_compiled if is_known else recipe.compile != "off":
        parts.append("torch.compile (reduce-overhead)" if recipe.graphs else "torch.compile")
    return ", ".join(parts) or "nothing applied"
