"""The one description of settings: flags, trials and the emitted `configure` line all come from it."""

import dataclasses
import json
import math
from dataclasses import dataclass
from typing import Any

LEVELS = ("O0", "O1", "O2", "O3")
DTYPES = ("auto", "bf16", "fp16")
KERNELS = ("auto", "autohalf", "torch")
COMPILE = ("off", "blocks", "whole")


@dataclass(frozen=True)
class Recipe:
    level: str = "O1"
    dtype: str = "auto"
    tf32: bool = False
    black_list: tuple[str, ...] = ()
    white_list: tuple[str, ...] = ()
    loss_scale: float | None = None  # None: dynamic
    kernels: str = "auto"
    fuse_norms: bool = True
    workers: int | None = None  # None: decided from the first batches
    graphs: bool = False
    whole_step: bool = False
    compile: str = "off"
    overlap: bool = False
    channels_last: bool = False
    cudnn_benchmark: bool = False
    fuse_loss: bool = True
    micro_batches: int = 1
    ddp: bool = False
    compress_gradients: bool = False
    audit: bool = True
    takeover: bool = False  # the level replaces the script's own autocast, or the one that it asks a framework for
    pad_lengths: bool = False  # to a few buckets, where the added positions are masked and unlabelled
    checkpointing: bool = True  # False: activations are kept where the script would recompute them
    adapt: bool = False  # a model without a CUDA graph is timed in parts and as written too, and runs the fastest way
    fsdp: bool = False  # the ranks of `ddp` each hold a shard of the weights
    unpad: bool = False  # rows that reach no result, as padding and unlabelled logits do, are not computed
    chunk_loss: bool = False  # a wide output layer and its cross-entropy run in chunks, so the logits never exist whole
    float8: bool = False  # large linear layers multiply in float8, through torchao
    own_group: bool = False  # the script starts its own ranks, and `fsdp` takes the place of its DDP
    fuse_backward: bool = True  # compiled code goes back through norms, GELU and dropout in autohalf's kernels

    def __post_init__(self) -> None:
        for name, choices in (("level", LEVELS), ("dtype", DTYPES), ("kernels", KERNELS), ("compile", COMPILE)):
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} must be one of {', '.join(choices)}, not {getattr(self, name)!r}")
        for name in (field.name for field in dataclasses.fields(self) if field.type is bool):
            if not isinstance(getattr(self, name), bool):
                raise ValueError(f"{name} must be True or False, not {getattr(self, name)!r}")
        object.__setattr__(self, "ddp", self.ddp or self.fsdp)
        object.__setattr__(self, "own_group", self.own_group and self.fsdp)
        for name in ("black_list", "white_list"):
            entries = getattr(self, name)
            if not isinstance(entries, list | tuple) or not all(isinstance(e, str) and e for e in entries):
                raise ValueError(f"{name} must be a list of names, not {entries!r}")
            object.__setattr__(self, name, tuple(dict.fromkeys(entries)))
        if both := sorted(set(self.black_list) & set(self.white_list)):
            raise ValueError(f"{', '.join(both)} cannot be on both the black list and the white list")
        if self.workers is not None and (type(self.workers) is not int or self.workers < 0):
            raise ValueError(f"workers must be a whole number from 0 up, not {self.workers!r}")
        if type(self.micro_batches) is not int or self.micro_batches < 1:
            raise ValueError(f"micro_batches must be a whole number from 1 up, not {self.micro_batches!r}")
        if self.micro_batches > 1 and (self.graphs or self.whole_step or self.compile != "off" or self.level == "O3"):
            raise ValueError("micro_batches cannot be combined with O3, graphs, whole_step or compile")
        if self.micro_batches > 1 and self.rewrites_graph:
            raise ValueError("micro_batches cannot be combined with unpad or chunk_loss")
        scale = self.loss_scale
        if scale is not None and not (isinstance(scale, int | float) and 0 < scale < math.inf):
            raise ValueError(f"loss_scale must be a positive number, not {scale!r}")

    @property
    def rewrites_graph(self) -> bool:
        """Whether a step is traced by torch.compile's front end, whatever `compile` says."""
        return self.unpad or self.chunk_loss

    @classmethod
    def from_dict(cls, settings: dict[str, Any]) -> "Recipe":
        known = [field.name for field in dataclasses.fields(cls)]
        if unknown := sorted(set(settings) - set(known)):
            raise ValueError(f"unknown setting {unknown[0]!r}; the settings are {', '.join(known)}")
        return cls(**settings)

    def as_dict(self) -> dict[str, Any]:
        return {name: list(value) if isinstance(value, tuple) else value for name, value in vars(self).items()}

    def changes(self) -> dict[str, Any]:
        """The settings that differ from the defaults."""
        defaults = Recipe().as_dict()
        return {name: value for name, value in self.as_dict().items() if value != defaults[name]}

    def arguments(self) -> str:
        """The arguments of `configure` as ASCII source text, which suits a file of any encoding."""
        stated = {"level": self.level} | ({} if self.level == "O0" else {"dtype": self.dtype}) | self.changes()
        return ", ".join(f"{name}={_literal(value)}" for name, value in stated.items())

    def summary(self) -> str:
        words = [self.level] if self.level == "O0" else [self.level, self.dtype]
        for name, value in self.changes().items():
            if name not in ("level", "dtype"):
                shown = ",".join(value) if isinstance(value, list) else value
                words.append(name if value is True else f"{name.removesuffix('_list')}={shown}")
        return " ".join(words)


def _literal(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    return json.dumps(value) if isinstance(value, str) and value.isascii() else ascii(value)
