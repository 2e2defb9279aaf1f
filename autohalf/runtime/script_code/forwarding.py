"""Recognises a closure that only hands its arguments to a module, as scripts write one for `checkpoint`."""

import inspect
import types
from typing import Any

from torch import nn


def _forms(module: Any = None) -> set[tuple]:
    def returning(*inputs: Any) -> Any:
        return module(*inputs)

    def naming(*inputs: Any) -> Any:
        outputs = module(*inputs)
        return outputs  # noqa: RET504

    def with_keywords(*inputs: Any, **options: Any) -> Any:
        return module(*inputs, **options)

    return {_form_of(function.__code__) for function in (returning, naming, with_keywords)}


def _form_of(code: types.CodeType) -> tuple:
    """Bytecode holds no names, so it is the same however the script spells them."""
    starred = code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
    return code.co_code, starred, code.co_argcount, code.co_kwonlyargcount, len(code.co_freevars)


_FORMS = _forms()


def wrapped_module(function: Any) -> nn.Module | None:
    if type(function) is not types.FunctionType or _form_of(function.__code__) not in _FORMS:
        return None
    held = function.__closure__[0].cell_contents  # type: ignore[index]
    return held if isinstance(held, nn.Module) else None
