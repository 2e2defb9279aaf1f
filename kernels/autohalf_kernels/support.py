"""Finds out, by trying, whether Triton can run here."""

import contextlib
import functools
import os

import torch

REGISTERS = 1 << 16  # of a multiprocessor


def triton_runs_on(device: torch.device) -> bool:
    interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    return device.type == ("cpu" if interpreted else "cuda") and _launch_succeeds(device)


@functools.cache
def _launch_succeeds(device: torch.device) -> bool:
    # An installed Triton can still lack a C compiler, Python's headers, a writable cache or support for the card.
    try:
        from .norm_triton import forward

        forward(torch.ones(1, 16, device=device), None, None, 1e-5, True, torch.float32)
    except torch.OutOfMemoryError:
        raise
    except Exception:
        return False
    return True


def launching_on(device: torch.device) -> contextlib.AbstractContextManager:
    """Triton launches on the current card, wherever its arguments live."""
    is_elsewhere = device.type == "cuda" and device.index != torch.cuda.current_device()
    return torch.cuda.device(device) if is_elsewhere else contextlib.nullcontext()


def register_cap(warps: int, resident: int) -> dict[str, int]:
    """The launch option with which so many programs fit on one multiprocessor at once. AMD's compiler has none."""
    return {} if torch.version.hip else {"maxnreg": min(255, REGISTERS // (32 * warps * resident)) & -8}


@functools.cache
def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1
