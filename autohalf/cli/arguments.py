"""The command line's grammar. An option that was left out is None, so that pyproject.toml can give it."""

import argparse
import math
import os
import re
from typing import Any, NoReturn

from .. import __version__
from ..common.passwords import without_passwords
from ..recipe import COMPILE, DTYPES, KERNELS
from .undo import add_undo_parser


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(without_passwords(message))


def parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    parser = _Parser(prog="autohalf", description="Make a PyTorch training script faster.")
    parser.add_argument("--version", action="version", version=f"autohalf {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND", dest="command")
    convert = commands.add_parser("convert", help="print a diff with every rewrite that is safe without a measurement")
    _add_shared_options(convert)
    _add_convert_options(convert)
    tune = commands.add_parser(
        "tune",
        help="time short trials of the script and print the fastest diff that trains the same",
        usage="autohalf tune (SCRIPT | -m MODULE) [options] [-- script arguments]",
    )
    _add_shared_options(tune)
    _add_tune_options(tune)

    report = commands.add_parser("report", help="show a finished study again, and write it as one HTML page")
    _completes_files(report.add_argument("study", nargs="?", metavar="STUDY", help="its folder (default: the latest)"))
    report.add_argument("-o", "--output", metavar="FILE", help="default: report.html in the study's folder")
    undo = add_undo_parser(commands)
    commands.add_parser("doctor", help="name what keeps this machine from its expected speed")
    rules = commands.add_parser("rules", help="list the rules, or explain some")
    rules.add_argument("names", nargs="*", metavar="RULE")
    completion = commands.add_parser("completion", help="print a shell's completion script")
    completion.add_argument("shell", choices=("bash", "zsh", "tcsh"))
    return parser, {"convert": convert, "tune": tune, "undo": undo}


def _completes_files(action: Any) -> None:
    action.complete = {"bash": "_shtab_compgen_files", "zsh": "_files", "tcsh": "f"}


def _add_switches(command: argparse.ArgumentParser, meanings: dict[str, str]) -> None:
    for flag, meaning in meanings.items():
        command.add_argument(flag, action="store_true", default=None, help=meaning)


def _add_shared_options(command: argparse.ArgumentParser) -> None:
    names: dict[str, Any] = {"type": _names, "action": "extend", "metavar": "NAME,..."}
    _completes_files(command.add_argument("scripts", nargs="*", metavar="SCRIPT", help="a .py file or a notebook"))
    command.add_argument("-m", "--module", metavar="MODULE", help="in place of SCRIPT, as for python -m")
    command.add_argument(
        "--include", help="files that the script loads by name", type=_names, action="extend", metavar="PATH,..."
    )
    command.add_argument("--dtype", choices=DTYPES, help="auto: bf16 or fp16 to suit the GPU, fp32 on a CPU")
    command.add_argument("--black-list", help="ops, module classes or module paths to keep in fp32", **names)
    command.add_argument("--white-list", help="the same, to force into 16 bits", **names)
    command.add_argument("--select", help="apply only these rules", **names)
    command.add_argument("--ignore", help="leave these rules out", **names)
    command.add_argument(
        "--plain", action=argparse.BooleanOptionalAction, help="write stock PyTorch, with no import of autohalf"
    )
    command.add_argument(
        "--audit",
        action=argparse.BooleanOptionalAction,
        help="let the running script check its fast paths (default: on)",
    )
    command.add_argument(
        "--keep-precision",
        action=argparse.BooleanOptionalAction,
        help="leave the script's own autocast and GradScaler in charge",
    )
    destination = command.add_mutually_exclusive_group()
    destination.add_argument("--write", action="store_true", help="change the files, and keep the diff for undoing")
    destination.add_argument("-o", "--output", metavar="PATH", help="write a converted copy: a file, or a folder/")
    command.add_argument("--json", action="store_true", help="print one JSON object instead of the diff")


def _add_convert_options(convert: argparse.ArgumentParser) -> None:
    add = convert.add_argument
    add("--level", metavar="O0|O1|O2|O3", help="fp32; products in 16 bits (default); activations too; weights too")
    add("--loss-scale", type=_scale, metavar="N|dynamic", help="a fixed loss scale for fp16 (default: dynamic)")
    switches = {
        "--tf32": "let fp32 products use TF32",
        "--graphs": "replay forward and backward passes from CUDA graphs",
        "--whole-step": "take the loss into the graphs and the compiled code",
        "--overlap": "copy batches to the GPU while it computes",
        "--channels-last": "run convolutions in the channels_last layout",
        "--cudnn-benchmark": "let cuDNN time its algorithms",
        "--pad-lengths": "pad batches of tokens to a few lengths, so that CUDA graphs and compiled code can be reused",
        "--ddp": "let the script run under torchrun, with its batch divided among the ranks",
        "--compress-gradients": "let ranks exchange gradients in 16 bits",
    }
    for flag, meaning in switches.items():
        add(flag, action=argparse.BooleanOptionalAction, help=meaning)
    add(
        "--checkpointing",
        action=argparse.BooleanOptionalAction,
        help="keep the script's gradient checkpointing (default), or spend memory to do without it",
    )
    add("--compile", choices=COMPILE, help="torch.compile repeated blocks or all (default: off)")
    add("--kernels", choices=KERNELS, help="whose fused norm, loss and Adam kernels run (default: auto)")
    add("--workers", type=_workers, metavar="N|auto", help="loader workers (default: decided as the script runs)")
    add("--micro-batches", type=_count, metavar="N", help="split each batch, to save memory")
    add("--reset", action="store_true", default=None, help="start from the defaults, not the script's earlier settings")
    add("--check", action="store_true", help="exit with 1 if a script would change; takes several scripts")


def _add_tune_options(tune: argparse.ArgumentParser) -> None:
    add = tune.add_argument
    add("--trials", type=_count, metavar="N", help="recipes to try (default: 20)")
    add("--trial-timeout", type=_positive, metavar="SECONDS", help="default: 300")
    add("--run-steps", type=_count, metavar="N", help="updates in the real run, so that start-up time counts too")
    add("--max-memory", type=_size, metavar="SIZE", help="such as 16GB; a tenth of it is kept free")
    add("--verify-steps", type=_count, metavar="N", help="compare the winner's losses over N steps")
    add(
        "--protection",
        choices=("auto", "overlay", "copy", "unenforced"),
        help="how trials are kept from your files (default: the best that this machine allows)",
    )
    add("--allow-write", type=_folder, action="append", metavar="FOLDER", help="let trials really change this folder")
    add("--allow-upload", type=_names, action="extend", metavar="HOST,...", help="let trials send data to these hosts")
    switches = {
        "--allow-unprotected": "go on where the kernel cannot enforce a protection",
        "--allow-batch-change": "also try a larger effective batch",
        "--fresh": "start a new study instead of resuming one",
    }
    _add_switches(tune, switches)
    add("--nproc-per-node", type=_count, metavar="N", help="run each trial under torchrun, with N ranks")
    add("--gpus", type=_names, action="extend", metavar="ID,...", help="run trials side by side, one on each card")
    add("--storage", metavar="URL", help="share the study through this database (default: $AUTOHALF_STORAGE)")
    add("--study-name", metavar="NAME", help="in that database (default: from the script and its arguments)")


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def _positive(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")


def _scale(text: str) -> float | str:
    return text if text == "dynamic" else _positive(text)


def _workers(text: str) -> int | str:
    try:
        return text if text == "auto" else int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is neither a whole number nor auto") from None


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 up")
    return int(text)


def _size(text: str) -> int:
    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([MGT])(i?)B?", text.strip(), re.IGNORECASE | re.ASCII)
    if not match or not float(match[1]):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 16GB, 16GiB or 800MB")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** (2 + "MGT".index(match[2].upper())))


def _folder(text: str) -> str:
    if not os.path.isdir(path := os.path.realpath(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a folder")
    return path
