"""Guards every Python process of a trial: this folder is on its PYTHONPATH. Any version of Python 3 may run this."""

import importlib
import importlib.machinery
import importlib.util
import os
import sys
import types

_HERE = os.path.dirname(os.path.abspath(__file__))


def load(name: str) -> types.ModuleType:
    """From autohalf's folder under another name, since this interpreter may have no autohalf, or another release."""
    package = sys.modules.setdefault("_autohalf_in_trial", types.ModuleType("_autohalf_in_trial"))
    package.__path__ = [os.path.normpath(os.path.join(_HERE, *[os.pardir] * 4))]
    return importlib.import_module("_autohalf_in_trial.tuning.sandbox.uploads." + name)


def _run_the_hidden_one() -> None:
    later = [entry for entry in sys.path[sys.path.index(_HERE) :] if entry != _HERE]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", later)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if __name__ == "sitecustomize":
    if sys.version_info >= (3, 10):  # noqa: UP036
        load("guard").install()
    _run_the_hidden_one()
