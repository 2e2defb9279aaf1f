"""Each fast path by its usual name: whether it ran, and if not, where and why."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from autohalf_rules import Note

from ...convert.conversion import Converter
from ...recipe import Recipe
from ...runtime.core.activity import Event
from ...runtime.core.refusals import FastPath
from ..candidates.effects import counted, replays
from ..candidates.space import NOTABLE_DATA_SHARE
from ..measurement import Measurement

Row = dict[str, Any]
MOST_REASONS = 3  # that are printed for one path


class _Path(NamedTuple):
    path: FastPath
    name: str
    rules: tuple[str, ...]
    remedy: str  # for a refusal that brings none
    events: tuple[Event, ...] = ()  # that show it running; without any, an edit that nothing refused does
    flag: str = ""  # that asks for it, if it is not there by default
    is_asked: Callable[[Recipe], bool] = lambda recipe: True
    needs_cuda: bool = False


_PATHS = (
    _Path(
        FastPath.MIXED_PRECISION, "mixed precision", ("cast-training", "framework-options"),
        "Keep the weights in fp32, and give --level so that autohalf does the casting.",
        flag="--level O2", is_asked=lambda recipe: recipe.level != "O0",
    ),
    _Path(
        FastPath.BF16_WEIGHTS, "bf16 weights (O3)", ("stored-weights",),
        "O3 needs bf16, torch's Adam or AdamW, and weights that only the model and the optimizer touch.",
        (Event.BF16_WEIGHT,), "--level O3", lambda recipe: recipe.level == "O3",
    ),
    _Path(
        FastPath.CUDA_GRAPHS, "CUDA graphs", ("cuda-graphs",),
        "Move that out of the forward pass, or do it with tensors that stay on the GPU.",
        (Event.GRAPH_REPLAY,), "--graphs", lambda recipe: recipe.graphs, needs_cuda=True,
    ),
    _Path(
        FastPath.COMPILE, "torch.compile", ("compile",),
        "Rewrite that with tensor operations, or move it out of the model or its repeated blocks.",
        (Event.COMPILATION,), "--compile blocks", lambda recipe: recipe.compile != "off",
    ),
    _Path(
        FastPath.UNPADDING, "unpadding", (),
        "Mask the padded positions in attention, in pooling and in the loss, and leave their results unread.",
        (Event.UNPADDED_BATCH,), "--unpad", lambda recipe: recipe.unpad,
    ),
    _Path(
        FastPath.CHUNKED_LOSS, "loss in chunks", (),
        "Pass the last linear layer's result straight to cross_entropy, and use those logits nowhere else.",
        (Event.CHUNKED_LOSS,), "--chunk-loss", lambda recipe: recipe.chunk_loss,
    ),
    _Path(
        FastPath.FUSED_OPTIMIZER, "fused optimizer", ("fused-optimizer",),
        "Use an optimizer of torch.optim, and leave its fused and foreach options unset.",
    ),
    _Path(
        FastPath.FUSED_ATTENTION, "fused attention", ("fused-attention",),
        "Call torch.nn.functional.scaled_dot_product_attention there.", (Event.FUSED_ATTENTION,),
    ),
    _Path(
        FastPath.FUSED_LOSS, "fused cross-entropy", ("fused-loss",),
        "Pass the model's logits straight to cross_entropy.", (Event.FUSED_LOSS,),
    ),
    _Path(FastPath.FUSED_NORM, "fused LayerNorm", ("fused-norm",), "Use torch.nn.LayerNorm or torch.nn.RMSNorm."),
    _Path(
        FastPath.FUSED_CLIPPING, "fused gradient clipping", ("fused-clipping",),
        "Call clip_grad_norm_ with its default options.", needs_cuda=True,
    ),
    _Path(
        FastPath.LOADER_WORKERS, "DataLoader workers", ("loader-workers",),
        "Set num_workers yourself, if the dataset can be copied into other processes.", (Event.EPOCH_IN_WORKERS,),
    ),
    _Path(
        FastPath.ASYNC_ITEM, "deferred .item()", ("deferred-reads",),
        "Add up the tensor itself, and call .item() only when you log.", (Event.DEFERRED_READ,), needs_cuda=True,
    ),
    _Path(
        FastPath.ASYNC_COPY, "overlapped copies to the GPU", ("overlapped-copies",),
        "Move each batch with .to(device) at the top of the loop.",
        flag="--overlap", is_asked=lambda recipe: recipe.overlap, needs_cuda=True,
    ),
)  # fmt: skip
_ON_REQUEST = {  # shown only if they ran or were refused
    FastPath.MICRO_BATCHES: ("micro-batches", Event.SPLIT_BATCH),
    FastPath.PADDING: ("padding to buckets", Event.PADDED_BATCH),
    FastPath.KEPT_ACTIVATIONS: ("no gradient checkpointing", Event.CHECKPOINT_OFF),
    FastPath.FLOAT8: ("float8", Event.FLOAT8),
    FastPath.FUSED_BACKWARD: ("fused backward kernels", Event.FUSED_BACKWARD),
    FastPath.ADAPTING: ("CUDA graphs for a model's parts", Event.RUN_IN_PARTS),
    FastPath.CAUSAL_KERNEL: ("causal attention kernel", Event.CAUSAL_ATTENTION),
}


class FastPaths:
    """Of one run. Lines are those of the user's files, also where the run's source was converted."""

    def __init__(
        self, converter: Converter, recipe: Recipe | None, measured: Measurement, notes: Sequence[Note], *, moved: bool
    ) -> None:
        """`recipe` was in force, or none was. `moved`: the run's source was the project converted under it."""
        self._converter, self._recipe, self._measured, self._notes = converter, recipe, measured, notes
        self._is_moved = moved
        self._places: dict[tuple[str, int], tuple[str, int]] = {}

    def rows(self) -> list[Row]:
        rows = [self._row(known) for known in _PATHS]
        for path in (path for path in FastPath if path not in {known.path for known in _PATHS}):
            name, *events = _ON_REQUEST.get(path, (path.value,))
            reasons, is_active = list(self._refusals(path, "")), counted(self._measured, *events)  # type: ignore[arg-type]
            if reasons or is_active:
                rows.append(_as_row(path, name, "active" if is_active else "refused", "", reasons))
        return rows

    def _row(self, known: _Path) -> Row:
        reasons = [*self._declined(known), *self._refusals(known.path, known.remedy)]
        if known.path is FastPath.LOADER_WORKERS and self._measured.data_share < NOTABLE_DATA_SHARE:
            reasons = [reason for reason in reasons if not reason["routine"]]  # nothing was lost
        state, detail = self._state(known, bool(reasons))
        if state == "active":
            reasons = [reason for reason in reasons if not reason["routine"]]
        elif not reasons and state == "refused":
            reasons = [_reason(None, None, detail, "Run it on a machine with a CUDA GPU.")]
        return _as_row(known.path, known.name, state, "" if state == "refused" else detail, reasons)

    def _state(self, known: _Path, has_reasons: bool) -> tuple[str, str]:
        recipe, measured = self._recipe, self._measured
        if (evidence := self._evidence(known, has_reasons)) is not None:
            return "active", evidence
        is_asked = recipe is not None and known.is_asked(recipe)
        if has_reasons or (is_asked and known.flag and known.needs_cuda and not measured.on_cuda):
            return "refused", "the model does not run on a CUDA GPU"
        if not is_asked:
            return "off", f"`autohalf convert{f' {known.flag}' * bool(known.flag)}` asks for it"
        if known.path in (FastPath.MIXED_PRECISION, FastPath.BF16_WEIGHTS) and not self._is_cast:
            if measured.device == "mps":
                return "off", "autohalf does not cast on Apple's GPUs"
            if recipe and recipe.dtype == "auto" and not measured.on_cuda:
                return "off", "on a CPU the dtype `auto` is fp32; `--dtype bf16` asks for 16 bits"
        if not known.rules:
            return "unused", "no call of this run took it"
        if not any(note.applied and note.rule in known.rules for note in self._notes):
            return "unused", "the script has no place for it"
        if known.needs_cuda and not measured.on_cuda:
            return "unused", "it needs a CUDA GPU"
        if known.path is FastPath.LOADER_WORKERS:
            waits = measured.data_share >= NOTABLE_DATA_SHARE
            return "unused", "none were added" if waits else "the step hardly waits for data"
        return "unused", "no call of this run took it" if self._is_cast else "it needs mixed precision"

    @property
    def _is_cast(self) -> bool:
        return bool(self._measured.runtime_dtype)

    def _evidence(self, known: _Path, has_reasons: bool) -> str | None:
        """What to say of a path that ran."""
        measured, path = self._measured, known.path
        if path is FastPath.MIXED_PRECISION:
            own = measured.own_dtype and f"{measured.own_dtype}, by the script's own autocast or weights"
            return measured.runtime_dtype or own or None
        if path is FastPath.CUDA_GRAPHS:
            return f"{counted(measured, Event.GRAPH_CAPTURE)} captured" if replays(measured) else None
        if counted(measured, *known.events):
            return ""
        by_the_script = {
            FastPath.COMPILE: measured.is_compiled and not has_reasons,
            FastPath.FUSED_OPTIMIZER: measured.has_fused_optimizer,
            FastPath.LOADER_WORKERS: measured.has_loader_workers,
        }
        if path is FastPath.FUSED_OPTIMIZER and counted(measured, Event.OWN_ADAM_STEP, Event.TORCH_ADAM_STEP):
            return "autohalf's Adam kernel" if counted(measured, Event.OWN_ADAM_STEP) else "torch's Adam kernel"
        if by_the_script.get(path):
            return "the script's own"
        is_edited = self._recipe and any(note.applied and note.rule in known.rules for note in self._notes)
        can_run = not known.events and not has_reasons and (measured.on_cuda or not known.needs_cuda)
        return "" if is_edited and can_run and self._recipe and known.is_asked(self._recipe) else None

    def _declined(self, known: _Path) -> Iterator[Row]:
        for note in dict.fromkeys(note for note in self._notes if not note.applied and note.rule in known.rules):
            file = f"{note.path}:cell {note.cell}" if note.cell else note.path
            yield _reason(file, note.line, note.message, known.remedy)

    def _refusals(self, path: FastPath, usual_remedy: str) -> Iterator[Row]:
        for refusal in self._measured.runtime.get("refusals", []):
            if refusal["path"] == path.name.lower():
                file, line = self._place(refusal["file"], refusal["line"]) if refusal["line"] else (None, None)
                cause = self._with_own_lines(f"{refusal['region']}: {refusal['cause']}")
                needs_cuda = any(known.needs_cuda for known in _PATHS if known.path is path)
                lacks_gpu = needs_cuda and not self._measured.on_cuda and refusal["quiet"]
                remedy = "Run it on a machine with a CUDA GPU." if lacks_gpu else usual_remedy
                yield _reason(file, line, cause, refusal["remedy"] or remedy, routine=refusal["quiet"])

    def _place(self, path: str, line: int) -> tuple[str, int]:
        if (path, line) not in self._places:
            files = self._converter.project.files
            real = os.path.realpath(path)  # of a file that is named relative to the current folder
            name = next((name for name, file in files.items() if real.endswith(str(file.path))), None)
            if name and self._recipe and self._is_moved:
                self._places[path, line] = self._converter.place_before(self._recipe, real, line)
            else:
                self._places[path, line] = name or path, line
        return self._places[path, line]

    def _with_own_lines(self, text: str) -> str:
        def moved(match: re.Match) -> str:
            files = [file for file in self._converter.project.files.values() if file.path.name == match[1]]
            return ":".join(map(str, self._place(str(files[0].path), int(match[2])))) if len(files) == 1 else match[0]

        return re.sub(r"([\w.-]+\.py):(\d+)", moved, text)


def _reason(file: str | None, line: int | None, cause: str, remedy: str, *, routine: bool = False) -> Row:
    return {"file": file, "line": line, "cause": cause, "remedy": remedy, "routine": routine}


def _as_row(path: FastPath, name: str, state: str, detail: str, reasons: list[Row]) -> Row:
    ordered = sorted(reasons, key=lambda reason: reason["routine"])
    return {"path": path.name.lower(), "name": name, "state": state, "detail": detail, "reasons": ordered}


def verdict_of(row: Row) -> str:
    state = "partly active" if row["state"] == "active" and row["reasons"] else row["state"]
    return ": ".join(filter(None, [state, row["detail"]]))


def sentences(row: Row) -> list[str]:
    """Each reason, and each remedy once."""
    lines, shown = [], row["reasons"][:MOST_REASONS]
    for number, reason in enumerate(shown, 1):
        lines.append(f"{reason['file']}:{reason['line']}: {reason['cause']}" if reason["line"] else reason["cause"])
        if reason["remedy"] and reason["remedy"] not in (later["remedy"] for later in shown[number:]):
            lines.append(f"To change that: {reason['remedy']}")
    return lines + [f"--json lists {more} more" for more in [len(row["reasons"]) - len(shown)] if more]


def as_lines(rows: list[Row]) -> Iterator[str]:
    width = max((len(row["name"]) for row in rows), default=0)
    for row in rows:
        yield f"  {row['name']:<{width}}  {verdict_of(row)}"
        yield from (f"      {sentence}" for sentence in sentences(row))
