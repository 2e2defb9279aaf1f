"""The state of torch's own autocast, which a script may have switched on around a call."""

import contextlib
from collections.abc import Iterator

import torch


def autocast_dtype(device_type: str) -> torch.dtype | None:
    """None while it is off."""
    is_on = device_type in ("cuda", "cpu", "mps", "xpu") and torch.is_autocast_enabled(device_type)
    return torch.get_autocast_dtype(device_type) if is_on else None


def autocast_in(device_type: str, dtype: torch.dtype | None) -> torch.autocast:
    """None switches it off, as it is during a script's backward pass."""
    return torch.autocast(device_type, dtype, enabled=dtype is not None)


@contextlib.contextmanager
def with_own_weight_cache() -> Iterator[None]:
    """For an extra run or a capture, which must neither use a cast that autocast has cached nor leave one behind.

    Switching the cache off would not do: a forward can switch it on again, and compiled code is guarded by the switch.
    """
    torch.clear_autocast_cache()
    try:
        yield
    finally:
        torch.clear_autocast_cache()
