"""The private APIs with which a graph of torch.compile's is traced again, and its attention is run without padding."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor


@contextlib.contextmanager
def faking() -> Iterator[None]:
    """Inside a backend of torch.compile: ops work on tensors without memory, whose sizes may be its symbols."""
    from torch._dispatch.python import enable_python_dispatcher

    with torch._guards.TracingContext.get().fake_mode, enable_python_dispatcher():  # type: ignore[union-attr]
        yield


def is_fake(tensor: Tensor) -> bool:
    """And no subclass with behaviour of its own."""
    return type(tensor) is torch._subclasses.FakeTensor


def expression_of(size: torch.SymInt) -> Any:
    """In SymPy."""
    return size.node.expr


def hint_of(size: torch.SymInt) -> int:
    """Its value in the call that is being traced. `int` would tie the graph to that."""
    return int(size.node.hint)


def outside_all_modes() -> contextlib.AbstractContextManager:
    return torch.utils._python_dispatch._disable_current_modes()


def is_higher_order(target: Any) -> bool:
    return isinstance(target, torch._ops.HigherOrderOperator)


def assert_on_device(condition: Tensor, message: str) -> None:
    """Without a wait, so a CUDA graph can hold it."""
    torch._assert_async(condition, message)


def varlen_attention(
    operands: tuple[Tensor, Tensor, Tensor],
    starts: tuple[Tensor, Tensor],
    longest: tuple[int, int],
    dropout: float,
    is_causal: bool,
    scale: float | None,
) -> Tensor:
    """Of [tokens, heads, width] tensors. The public `varlen_attn` has no dropout."""
    return torch.ops.aten._flash_attention_forward(
        *operands, *starts, *longest, dropout, is_causal, False, scale=scale
    )[0]
