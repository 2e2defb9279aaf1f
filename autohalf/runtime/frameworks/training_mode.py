"""The Trainer calls `model.train()` at every step. On a large model, that is a quarter of the host's work."""

import functools
import itertools
import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from ..core import torch_private
from ..core.origins import Origin, origin_of_namespace
from ..core.patches import Patch, Patcher
from ..core.state import runtime
from ..core.thread_state import thread

_SETTING = ("children", "named_children", "__setattr__")
_CHILDREN = operator.itemgetter(torch_private.MODULE_TABLES[-1])
_VALUES = operator.methodcaller("values")
MAX_DEPTH = 16  # a deeper model is asked again for each of its parts


def skip_idle_switches() -> None:
    runtime.patches.install(Patch.TRAINING_MODE, _intercept_train)


def _intercept_train(patcher: Patcher) -> None:
    plain = nn.Module.train
    if origin_of_namespace(getattr(plain, "__globals__", {})) is not Origin.TORCH:
        return  # another library's patch may do more

    @functools.wraps(plain)
    def train(self: Any, mode: bool = True) -> Any:
        is_ours = not torch.compiler.is_compiling() and thread.watcher is None and nn.Module.train is train
        return self if is_ours and _would_change_nothing(self, mode) else plain(self, mode)

    patcher.replace(nn.Module, "train", train)


def _would_change_nothing(root: nn.Module, mode: bool) -> bool:
    """A `train` of a module's own always runs. The root's has run already, or it has asked for torch's."""
    if type(mode) is not bool or not _inherit({type(root)}, _SETTING):
        return False
    namespaces = [vars(root)]
    for _ in range(MAX_DEPTH):  # a level at a time, without a Python loop over the modules
        modes = map(dict.get, namespaces, itertools.repeat("training"))
        if not all(map(operator.is_, modes, itertools.repeat(mode))):
            return False
        level = list(itertools.chain.from_iterable(map(_VALUES, filter(None, map(_CHILDREN, namespaces)))))
        if type(None) in (kinds := set(map(type, level))):
            level = [module for module in level if module is not None]
        if not level or not _inherit(kinds - {type(None)}, (*_SETTING, "train")):
            return not level
        namespaces = list(map(vars, level))
        if any(map(operator.contains, namespaces, itertools.repeat("train"))):
            return False
    return False


def _inherit(kinds: set[type], methods: Iterable[str]) -> bool:
    has_usual_methods = all(getattr(kind, name, None) is getattr(nn.Module, name) for kind in kinds for name in methods)
    return has_usual_methods and not any(hasattr(kind, "training") for kind in kinds)
