"""Makes Lightning's Trainer or Fabric, also for LightningCLI and Hydra, and connects it to the runtime."""

import functools
import inspect
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ..core.refusals import FastPath, refuse
from .construction import Call, construct, library_base, target_of
from .lightning_precision import PACKAGES, connect_fabric, connect_trainer, is_sharding
from .overrides import collect_predecessors
from .stock_precision import StockPrecision

_VARIABLE_PREFIXES = {"Trainer": "PL_TRAINER_", "Fabric": "LT_"}


def make(stock: StockPrecision, build: Any, /, *args: Any, **kwargs: Any) -> Any:
    if base := library_base(build, PACKAGES, "LightningCLI"):
        return construct(build, base, functools.partial(_adjust_cli, stock, build), args, kwargs)
    if _is_hydras_instantiate(build, args, kwargs):
        # The partial shows the class and its finished arguments. It is called as it is, so that Hydra's checks run.
        postponed = build(*args, **kwargs, _partial_=True)
        if not isinstance(postponed, functools.partial):
            return postponed
        build, args, kwargs = postponed, (), {}
    return _make_trainer(stock, build, args, kwargs)


def _is_hydras_instantiate(build: Any, args: tuple, kwargs: dict[str, Any]) -> bool:
    """In a form that can hand over the class and its finished arguments, which takes Hydra 1.2."""
    if not inspect.isfunction(build) or build.__module__.partition(".")[0] != "hydra":
        return False
    config = kwargs.get("config", args[0] if args else None)
    is_old = sys.modules["hydra"].__version__.startswith(("0.", "1.0.", "1.1."))
    return not is_old and "_partial_" not in kwargs and not _setting(config, "_partial_")


def _make_trainer(
    stock: StockPrecision, build: Any, args: tuple, kwargs: dict[str, Any], *, is_firm: bool = False
) -> Any:
    """`is_firm`: the command line has asked for its precision."""
    asked = None

    def adjust(call: Call) -> None:
        nonlocal asked, is_firm
        given = functools.partial(_given, call, base)
        if isinstance(call.get("plugins"), Iterator):
            call.set("plugins", list(call.get("plugins")))
        asked = given("precision")
        is_firm |= _has_precision_plugin(given("plugins"), given("strategy"))
        is_firm |= bool(base and base.__name__ == "Fabric" and "LT_PRECISION" in os.environ)
        if not is_sharding(given("strategy")):
            return
        if is_firm or not call.accepts("precision", "plugins", "strategy"):
            stock.keep("the model is sharded, and a plugin, the launch or a subclass has fixed its precision")
        elif dtype := stock.dtype(asked, on_cpu=_is_cpu(given("accelerator"))):
            call.set("precision", _spelled(dtype, base))

    kind = target_of(build)
    if base := library_base(kind, PACKAGES, "Trainer") or library_base(kind, PACKAGES, "Fabric"):
        made = construct(build, base, adjust, args, kwargs)
    else:  # such as `Trainer.from_argparse_args`
        adjust(call := Call(build, args, kwargs))
        made = build(*call.args, **call.kwargs)
    for name, connect in (("Trainer", connect_trainer), ("Fabric", connect_fabric)):
        if library_base(type(made), PACKAGES, name):
            collect_predecessors(made)
            connect(stock, made, asked, is_firm=is_firm)
    return made


def _given(call: Call, base: type | None, name: str) -> Any:
    if (passed := call.get(name)) is not None:
        return passed
    if base is None:
        return _setting(call.kwargs.get("config", call.args[0] if call.args else None), name)
    from_launch = os.environ.get(_VARIABLE_PREFIXES[base.__name__] + name.upper())
    return from_launch or (None if call.instance is not None else call.default(name))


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


def _adjust_cli(stock: StockPrecision, kind: type, call: Call) -> None:
    """The Trainer's options are known only once the command line and its files have been read."""
    if (cli := call.instance) is None:
        refuse(FastPath.FRAMEWORK_OPTION, kind.__name__, "it calls its base in a way of its own")
    else:
        cli.instantiate_trainer = functools.partial(_instantiate_trainer, stock, cli)


def _instantiate_trainer(stock: StockPrecision, cli: Any, /, *args: Any, **kwargs: Any) -> Any:
    trainer_class: Callable[..., Any] = cli.trainer_class

    @functools.wraps(trainer_class, updated=())
    def build(**options: Any) -> Any:
        usual = cli.trainer_defaults.get("precision", Call(trainer_class, (), {}).default("precision"))
        return _make_trainer(stock, trainer_class, (), options, is_firm=options.get("precision") not in (None, usual))

    cli.trainer_class = build
    try:
        return type(cli).instantiate_trainer(cli, *args, **kwargs)
    finally:
        cli.trainer_class = trainer_class
