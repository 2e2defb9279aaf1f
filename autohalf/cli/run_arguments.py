"""The options of the commands that run the script: `tune` and `explain`."""

import argparse

from . import values

USAGE = "autohalf {0} (SCRIPT | -m MODULE) [options] [-- script arguments]\n       autohalf {0} [options] -- COMMAND..."


def add_tune_options(tune: argparse.ArgumentParser) -> None:
    add = tune.add_argument
    add("--trials", type=values.count, metavar="N", help="recipes to try (default: 20)")
    add("--time-budget", type=values.positive, metavar="SECONDS", help="end by then, with the best verified recipe")
    add("--run-steps", type=values.count, metavar="N", help="updates in the real run, so that start-up time counts too")
    add("--max-memory", type=values.size, metavar="SIZE", help="such as 16GB; a tenth of it is kept free")
    add("--verify-steps", type=values.count, metavar="N", help="compare the winner's losses over N steps")
    add("--allow-batch-change", action=argparse.BooleanOptionalAction, help="also try a larger effective batch")
    add("--fresh", action="store_true", default=None, help="start a new study instead of resuming one")
    add("--one-at-a-time", action="store_true", default=None, help="do not start trials ahead of their turn")
    add(
        "--gpus", type=values.names, action="extend", metavar="ID,...", help="run trials side by side, one on each card"
    )
    add("--storage", metavar="URL", help="share the study through this database (default: $AUTOHALF_STORAGE)")
    add("--study-name", metavar="NAME", help="in that database (default: from the script and its arguments)")
    _add_run_options(tune)


def add_explain_options(explain: argparse.ArgumentParser) -> None:
    explain.add_argument("--as-is", action="store_true", help="run an unconverted script without converting it")
    explain.add_argument("--json", action="store_true", help="print one JSON object")
    explain.set_defaults(output=None)
    _add_run_options(explain)


def _add_run_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--trial-timeout", type=values.positive, metavar="SECONDS", help="for each run (default: 300)")
    add(
        "--protection",
        choices=("auto", "overlay", "copy", "unenforced"),
        help="how trials are kept from your files (default: the best that this machine allows)",
    )
    add(
        "--allow-write",
        type=values.folder,
        action="append",
        metavar="FOLDER",
        help="let trials really change this folder",
    )
    add(
        "--allow-upload",
        type=values.names,
        action="extend",
        metavar="HOST,...",
        help="let trials send data to these hosts",
    )
    add(
        "--allow-unprotected",
        action="store_true",
        default=None,
        help="go on where the kernel cannot enforce a protection",
    )
    add("--nproc-per-node", type=values.count, metavar="N", help="run each trial under torchrun, with N ranks")
