"""Which objects hold nothing that could change a result, and which hold state that Python cannot read."""

import collections
import datetime
import decimal
import enum
import functools
import io
import random
import re
import sys
import threading
import types
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ..core.origins import Origin, origin_of_class
from ..core.thread_state import thread
from .places import SCALARS

_IMMUTABLE = (
    *SCALARS, slice, type(...), type(NotImplemented), enum.Enum, re.Pattern, decimal.Decimal, datetime.date,
    datetime.timedelta, types.CodeType, types.GenericAlias, types.UnionType, types.MemberDescriptorType,
    types.GetSetDescriptorType, types.MethodDescriptorType, types.WrapperDescriptorType,
    types.ClassMethodDescriptorType, torch.layout, torch.memory_format, torch.finfo, torch.iinfo,
    torch.jit.ScriptFunction,
)  # fmt: skip
LOCKS = (type(threading.Lock()), type(threading.RLock()))
# These change as they are used, but feed nothing back into a result. What they write is seen by the watcher.
_BYSTANDERS = frozenset({"logging", "pathlib", "tqdm", "rich", "typing", "abc", "_abc", "operator", "_operator"})
# The snapshot knows how to read what these keep outside their attributes.
_READABLE_BASES = (
    object, dict, list, tuple, set, frozenset, collections.OrderedDict, collections.defaultdict, collections.deque,
    types.SimpleNamespace, threading.local,
)  # fmt: skip
_NATIVE_MEMBERS = (types.WrapperDescriptorType, types.MethodDescriptorType, types.BuiltinFunctionType)


def is_inert(item: Any) -> bool:
    kind: Any = type(item)
    is_set_aside = thread.sets_steps_aside and issubclass(kind, Optimizer | LRScheduler)
    return _is_inert_kind(kind) or is_set_aside or is_global_generator(item)


@functools.lru_cache(maxsize=4096)
def _is_inert_kind(kind: type) -> bool:
    package = str(kind.__module__).partition(".")[0]
    if kind is object or issubclass(kind, (*_IMMUTABLE, *LOCKS, io.IOBase)) or package in _BYSTANDERS:
        return True
    if package == "numpy":  # its numbers, dtypes and functions
        return kind.__name__ != "ndarray" and "random" not in kind.__module__ and not hasattr(kind, "__setitem__")
    is_native_enum = package == "torch" and hasattr(kind, "__members__")
    # Only native code can look into these, and the watcher judges its calls.
    is_native_function = kind.__name__.startswith(("pybind11_detail_function_record", "PyCapsule"))
    is_ours = origin_of_class(kind) in (Origin.OURS, Origin.KERNEL) and not issubclass(kind, torch.Tensor)
    return (
        is_ours
        or is_native_enum
        or is_native_function
        or kind.__name__ in ("cython_function_or_method", "_tuplegetter")
    )


@functools.lru_cache(maxsize=4096)
def is_readable(kind: type) -> bool:
    """Whether all of an instance's state lies in its attributes and its items."""
    return all(base in _READABLE_BASES or not _is_native(base) for base in kind.__mro__)


def _is_native(kind: type) -> bool:
    members = (member for member in vars(kind).values() if isinstance(member, _NATIVE_MEMBERS))
    is_own = any(kind in (getattr(m, "__objclass__", None), getattr(m, "__self__", None)) for m in members)
    return is_own or kind.__module__ == "pybind11_builtins"


def is_array(item: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return (numpy is not None and isinstance(item, numpy.ndarray)) or type(item).__name__ in ("bytearray", "array")


def is_random_generator(item: Any) -> bool:
    """One of the script's own, as against the global ones, which torch reseeds in each loader worker."""
    is_numpys = str(type(item).__module__).startswith("numpy.random") and hasattr(item, "shuffle")
    is_generator = is_numpys or isinstance(item, random.Random | torch.Generator)
    return is_generator and not isinstance(item, random.SystemRandom) and not is_global_generator(item)


def is_global_generator(item: Any) -> bool:
    pythons, torchs, numpys = global_generators()
    return item is pythons or item is torchs or item is numpys


def global_generators() -> tuple[Any, Any, Any]:
    numpys = getattr(getattr(sys.modules.get("numpy.random"), "rand", None), "__self__", None)
    return random.random.__self__, torch.default_generator, numpys  # type: ignore[attr-defined]


def attributes_of(item: Any) -> dict | None:
    """Without running a `__getattr__` of the script's, which a config class may answer for any name."""
    lookup = threading.local.__getattribute__ if isinstance(item, threading.local) else object.__getattribute__
    try:
        attributes = lookup(item, "__dict__")
    except AttributeError:
        return None
    return attributes if isinstance(attributes, dict) else None
