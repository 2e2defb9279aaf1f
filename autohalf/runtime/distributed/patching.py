"""Replaces functions of torch that a script may have imported by name."""

import sys
import types
from collections.abc import Callable, Mapping
from typing import Any

from ..core.origins import Origin, origin_of_namespace
from ..core.patches import Patcher


def replace_also_where_imported(patcher: Patcher, home: Any, wrappers: Mapping[str, Callable[[Any], Any]]) -> None:
    modules = [module for module in list(sys.modules.values()) if isinstance(module, types.ModuleType)]
    own = [module for module in modules if origin_of_namespace(vars(module)) in (Origin.USER, Origin.LIBRARY)]
    for name, wrap in wrappers.items():
        plain, wrapped = getattr(home, name), wrap(getattr(home, name))
        for module in (module for module in [home, *own] if vars(module).get(name) is plain):
            patcher.replace(module, name, wrapped)
