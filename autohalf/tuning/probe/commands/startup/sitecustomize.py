"""Python runs this as each process of a launch command starts. That interpreter may be old, and may lack autohalf."""

import importlib.machinery
import importlib.util
import json
import os
import signal
import sys
from typing import Any


def _run_the_next_sitecustomize() -> None:
    folders = [os.path.abspath(entry) for entry in sys.path]
    here = os.path.dirname(os.path.abspath(__file__))
    later = [folder for folder in folders[folders.index(here) :] if folder != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", later)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


class _StopsAtTorch:
    """A helper that never imports torch may well run in an environment without autohalf."""

    def __init__(self, folder: str) -> None:
        self.folder = folder

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        if name == "torch":
            found = {"lacks_autohalf": True, "python": sys.executable, "has_pip": bool(importlib.util.find_spec("pip"))}
            with open(os.path.join(self.folder, "launch.json"), "w") as file:
                json.dump(found, file)
            for group in (int(os.environ["AUTOHALF_TRIAL_JOB"]), os.getpgrp()):
                os.killpg(group, signal.SIGKILL)


def _attach(plan: str) -> None:
    folder = os.path.dirname(plan)

    def check_in() -> None:
        os.makedirs(os.path.join(folder, "processes", str(os.getpid())), exist_ok=True)

    check_in()
    os.register_at_fork(after_in_child=check_in)
    try:
        from autohalf import __version__
        from autohalf.tuning.probe.commands import started
    except (ImportError, SyntaxError):
        __version__ = ""
    if __version__ == os.environ["AUTOHALF_TRIAL_VERSION"]:
        started.on_start(plan)
    else:
        sys.meta_path.insert(0, _StopsAtTorch(folder))  # type: ignore[arg-type]


_run_the_next_sitecustomize()
# There may be several copies of this file on the path.
if "AUTOHALF_TRIAL_PLAN" in os.environ and not hasattr(sys, "autohalf_is_attached"):
    sys.autohalf_is_attached = True  # type: ignore[attr-defined]
    _attach(os.environ["AUTOHALF_TRIAL_PLAN"])
