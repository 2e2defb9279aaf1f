"""Lightning's Trainer, Fabric and LightningCLI: `precision`, and a callback that compiles."""

import functools
import inspect
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ..core.refusals import FastPath, refuse
from . import lightning_callbacks
from .construction import Call, construct, library_base, target_of
from .request import Request, note_replaced_precision

PACKAGES = ("lightning", "pytorch_lightning", "lightning_fabric")
_VARIABLE_PREFIXES = {"Trainer": "PL_TRAINER_", "Fabric": "LT_"}


def make(request: Request, build: Any, /, *args: Any, **kwargs: Any) -> Any:
    if base := library_base(build, PACKAGES, "LightningCLI"):
        return construct(build, base, functools.partial(_adjust_cli, request, build), args, kwargs)
    if _is_hydras_instantiate(build, args, kwargs):
        # The partial shows the class and its finished arguments. It is called as it is, so that Hydra's checks run.
        postponed = build(*args, **kwargs, _partial_=True)
        if not isinstance(postponed, functools.partial):
            return postponed
        build, args, kwargs = postponed, (), {}
    return _make_trainer(request, build, args, kwargs)


def _is_hydras_instantiate(build: Any, args: tuple, kwargs: dict[str, Any]) -> bool:
    """In a form that can hand over the class and its finished arguments, which takes Hydra 1.2."""
    if not inspect.isfunction(build) or build.__module__.partition(".")[0] != "hydra":
        return False
    config = kwargs.get("config", args[0] if args else None)
    is_old = sys.modules["hydra"].__version__.startswith(("0.", "1.0.", "1.1."))
    return not is_old and "_partial_" not in kwargs and not _setting(config, "_partial_")


def _make_trainer(request: Request, build: Any, args: tuple, kwargs: dict[str, Any], *, is_open: bool = True) -> Any:
    has_set_precision = False

    def adjust(call: Call) -> None:
        nonlocal has_set_precision
        has_set_precision = is_open and _set_precision(request, call, kind, base)

    kind = target_of(build)
    if base := library_base(kind, PACKAGES, "Trainer") or library_base(kind, PACKAGES, "Fabric"):
        made = construct(build, base, adjust, args, kwargs)
    else:  # such as `Trainer.from_argparse_args`
        adjust(call := Call(build, args, kwargs))
        made = build(*call.args, **call.kwargs)
    if trainer_class := library_base(type(made), PACKAGES, "Trainer"):
        hooks = [lightning_callbacks.compile_children] if request.compiles else []
        hooks += [lightning_callbacks.allow_clipping] if has_set_precision and made.gradient_clip_val else []
        made.callbacks = [*made.callbacks, *(lightning_callbacks.at_train_start(trainer_class, hook) for hook in hooks)]
    elif request.compiles:
        refuse(FastPath.COMPILE, type(made).__name__, "it has no option for it")
    return made


def _set_precision(request: Request, call: Call, kind: Any, base: type | None) -> bool:
    def given(name: str) -> Any:
        if (passed := call.get(name)) is not None:
            return passed
        if base is None:
            return _setting(call.kwargs.get("config", call.args[0] if call.args else None), name)
        from_launch = os.environ.get(_VARIABLE_PREFIXES[base.__name__] + name.upper())
        return from_launch or (None if call.instance is not None else call.default(name))

    if isinstance(call.get("plugins"), Iterator):
        call.set("plugins", list(call.get("plugins")))
    own = given("precision")
    if not call.accepts("precision", "plugins", "strategy"):
        name = getattr(kind, "__name__", kind)
        request.keep_precision(f"{name} takes no precision, and its call to Lightning is out of reach")
    elif _has_precision_plugin(given("plugins"), given("strategy")):
        request.keep_precision("the script gives Lightning a precision plugin")
    elif base and base.__name__ == "Fabric" and "LT_PRECISION" in os.environ:
        request.keep_precision("`fabric run` sets it, and Fabric refuses another")
    elif dtype := request.dtype(own, on_cpu=_is_cpu(given("accelerator"))):
        note_replaced_precision(own, dtype)
        call.set("precision", _spelled(dtype, base))
        return True
    return False


def _setting(parsed: Any, name: str) -> Any:
    return parsed.get(name) if hasattr(parsed, "keys") else getattr(parsed, name, None)


def _has_precision_plugin(plugins: Any, strategy: Any) -> bool:
    listed = plugins if isinstance(plugins, Sequence | set) else [plugins]
    # A strategy's public attribute makes up a plugin where there is none.
    in_strategy = [getattr(strategy, name, None) for name in ("_precision_plugin", "_precision")]
    return any(library_base(type(plugin), PACKAGES, "Precision") for plugin in (*listed, *in_strategy))


def _is_cpu(accelerator: Any) -> bool:
    return accelerator == "cpu" or bool(library_base(type(accelerator), PACKAGES, "CPUAccelerator"))


def _spelled(dtype: str, base: type | None) -> str | int:
    names = [base.__module__.partition(".")[0]] if base else PACKAGES
    package = next((sys.modules[name] for name in names if name in sys.modules), None)
    if getattr(package, "__version__", "2").startswith("1."):
        return "bf16" if dtype == "bf16" else 16
    return f"{dtype.removeprefix('fp')}-mixed"


def _adjust_cli(request: Request, kind: type, call: Call) -> None:
    """The Trainer's options are known only once the command line and its files have been read."""
    if (cli := call.instance) is None:
        refuse(FastPath.FRAMEWORK_OPTION, kind.__name__, "it calls its base in a way of its own")
    else:
        cli.instantiate_trainer = functools.partial(_instantiate_trainer, request, cli)


def _instantiate_trainer(request: Request, cli: Any, /, *args: Any, **kwargs: Any) -> Any:
    trainer_class: Callable[..., Any] = cli.trainer_class

    @functools.wraps(trainer_class, updated=())
    def build(**options: Any) -> Any:
        usual = cli.trainer_defaults.get("precision", Call(trainer_class, (), {}).default("precision"))
        if not (is_open := options.get("precision") in (None, usual)):
            request.keep_precision(f"the command line or its configuration asks for {options['precision']}")
        return _make_trainer(request, trainer_class, (), options, is_open=is_open)

    cli.trainer_class = build
    try:
        return type(cli).instantiate_trainer(cli, *args, **kwargs)
    finally:
        cli.trainer_class = trainer_class
