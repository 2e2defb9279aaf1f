"""Reasons why a DataLoader would deliver other samples from worker processes than from the main one."""

import ast
import inspect
import io
import multiprocessing
import sys
import tokenize
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.utils.data import BatchSampler, DataLoader

from ..python_state.code_names import names_in
from ..python_state.object_kinds import is_random_generator
from .dataset_state import DatasetState

_CONNECTIONS = ("sqlite3", "h5py", "socket", "lmdb", "zipfile", "tarfile", "tables", "netCDF4", "psycopg", "psycopg2")


def dataset_hazard(state: DatasetState) -> str | None:
    if any(not tensor.is_cpu for tensor in state.tensors):
        return "the dataset holds GPU tensors"
    for item in state.objects:
        package = type(item).__module__.partition(".")[0]
        if item is sys.stdout or item is sys.stderr:
            continue
        if (isinstance(item, io.IOBase) and not item.closed) or package in _CONNECTIONS:
            return "the dataset holds an open file or connection, whose position workers would share"
        if package in ("multiprocessing", "ctypes") and hasattr(type(item), "value"):
            return "the dataset reads a shared value, which workers would read ahead of time"
        if is_random_generator(item):
            return "the dataset has a random generator of its own, which every worker would repeat"
        if hasattr(type(item), "cache_clear") and _draws(item.__wrapped__):
            return "the dataset caches random samples, which each worker would draw anew"
        if isinstance(item, Iterator) and not isinstance(item, io.IOBase):
            return "the dataset draws from an iterator, which every worker would repeat"
        if isinstance(item, nn.Module) and any(weight.requires_grad for weight in item.parameters()):
            return "the dataset uses a model, whose weights would go stale in a worker"
    return None


def _draws(function: Any) -> bool:
    names = names_in(function.__code__).loaded if inspect.isfunction(function) else ()
    return any(name.startswith(("rand", "normal", "uniform", "choice", "sample", "shuffle")) for name in names)


def sampler_hazard(loader: DataLoader) -> str | None:
    sampler: Any = getattr(loader.batch_sampler, "whole", loader.batch_sampler)  # behind a rank's share
    while type(sampler) is BatchSampler:
        sampler = sampler.sampler
    own = not type(sampler).__module__.startswith("torch.utils.data")
    if own and (isinstance(sampler, Iterator) or not _picks_in_advance(type(sampler).__iter__)):
        return f"{type(sampler).__name__} picks samples as training goes, and workers would ask it ahead of time"
    return None


def _picks_in_advance(start: Any) -> bool:
    """As `return iter(indices)` does. A generator in it may be no more than a sum's, which costs only the workers."""
    code = getattr(start, "__code__", None)
    if code is None:
        return True
    parts = [code, *filter(inspect.iscode, code.co_consts)]
    is_lazy = any(part.co_flags & inspect.CO_GENERATOR for part in parts) or {"map", "filter"} & set(code.co_names)
    return not is_lazy and not {"iter", "__iter__"}.isdisjoint(code.co_names)


def start_method(loader: DataLoader) -> str:
    if loader.multiprocessing_context is not None:
        return loader.multiprocessing_context.get_start_method()
    # Asking without `allow_none` would fix the method, and break a later `set_start_method`.
    return multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]


def process_hazard(loader: DataLoader) -> str | None:
    if multiprocessing.current_process().daemon:
        return "a daemon process cannot start workers"
    if start_method(loader) != "fork" and not _under_main_guard():
        return 'workers would run the script again: it has no `if __name__ == "__main__":` guard'
    return None


def _under_main_guard() -> bool:
    for entry in inspect.stack(0):
        if entry.function == "<module>" and entry.frame.f_globals.get("__name__") in ("__main__", "__mp_main__"):
            try:
                with tokenize.open(entry.filename) as file:
                    statements = ast.parse(file.read()).body
            except (OSError, SyntaxError):
                return False
            return any(
                isinstance(statement, ast.If)
                and "'__main__'" in ast.unparse(statement.test)
                and statement.lineno <= entry.lineno <= (statement.body[-1].end_lineno or 0)
                for statement in statements
            )
    return False
