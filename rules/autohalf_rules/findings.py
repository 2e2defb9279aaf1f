"""What rules are given, and what they answer."""

import ast
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from .analysis.source import Source
from .edits import Edit, Enclose

if TYPE_CHECKING:
    from .analysis import Analysis


@dataclass(frozen=True)
class Options:
    rules: frozenset[str]  # the selected ones
    configure_arguments: str
    precision: str = ""  # such as "O1, bf16"; empty at O0
    dtype: str = "auto"
    workers: int | None = None
    may_be_fp16: bool = False
    tf32: bool = False
    graphs: bool = False
    whole_step: bool = False
    compile: str = "off"
    overlap: bool = False
    stores_weights: bool = False
    channels_last: bool = False
    cudnn_benchmark: bool = False
    micro_batches: int = 1
    ddp: bool = False
    fsdp: bool = False
    compress_gradients: bool = False
    black_list: tuple[str, ...] = ()
    white_list: tuple[str, ...] = ()
    takeover: bool = False
    pad_lengths: bool = False
    unpad: bool = False
    chunk_loss: bool = False
    checkpointing: bool = True


@dataclass(frozen=True)
class Note:
    rule: str
    path: str
    line: int
    applied: bool
    message: str
    cell: int | None = None  # of a notebook; `line` is then in that cell


@dataclass(frozen=True)
class Finding:
    """A place that concerns a rule. The engine decides from the selection and the comments which edit is made."""

    source: Source
    node: ast.stmt | ast.expr
    message: str
    edit: Edit | Enclose | None = None  # None where nothing is left to edit
    undo: Edit | None = None  # takes an earlier conversion's edit back
    declined: bool = False  # then the message is the reason


@dataclass(frozen=True)
class Rule:
    name: str
    explanation: str  # its first line is the summary
    find: Callable[["Analysis", Options], Iterator[Finding]]
    is_needed: Callable[[Options], bool] = lambda options: True
    needs_import: bool = True  # its edits name the runtime
    comes_last: bool = False  # its edits are made once, after all others have settled

    @property
    def summary(self) -> str:
        return self.explanation.splitlines()[0]
