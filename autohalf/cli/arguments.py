"""The command line's grammar. An option that was left out is None, so that pyproject.toml can give it."""

import argparse
from typing import Any, NoReturn

from .. import __version__
from ..common.passwords import without_passwords
from ..recipe import COMPILE, DTYPES, KERNELS
from . import values
from .run_arguments import USAGE, add_explain_options, add_tune_options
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
    _add_output_options(convert)
    _add_convert_options(convert)
    tune = commands.add_parser(
        "tune",
        help="time short trials of the script and print the fastest diff that trains the same",
        usage=USAGE.format("tune"),
    )
    _add_shared_options(tune)
    _add_output_options(tune)
    add_tune_options(tune)
    _add_settings(tune.add_argument_group("settings to pin", "Those that are left out are searched."))
    explain = commands.add_parser(
        "explain",
        help="run the script briefly, and show where its time goes and why each fast path is active or not",
        usage=USAGE.format("explain"),
    )
    _add_shared_options(explain)
    add_explain_options(explain)
    explain.set_defaults(write=False, output=None)
    _add_settings(explain.add_argument_group("settings", "By default the script's own, or else the fastest."))

    report = commands.add_parser("report", help="show a finished study again, and write it as one HTML page")
    _completes_files(report.add_argument("study", nargs="?", metavar="STUDY", help="its folder (default: the latest)"))
    report.add_argument("-o", "--output", metavar="FILE", help="default: report.html in the study's folder")
    undo = add_undo_parser(commands)
    commands.add_parser("doctor", help="name what keeps this machine from its expected speed")
    rules = commands.add_parser("rules", help="list the rules, or explain some")
    rules.add_argument("names", nargs="*", metavar="RULE")
    completion = commands.add_parser("completion", help="print a shell's completion script")
    completion.add_argument("shell", choices=("bash", "zsh", "tcsh"))
    return parser, {"convert": convert, "tune": tune, "explain": explain, "undo": undo}


def searched_options() -> set[str]:
    """The settings of `convert` that `tune` searches, by their names in the parsed arguments."""
    _add_settings(parser := argparse.ArgumentParser())
    return set(vars(parser.parse_args([])))


def _completes_files(action: Any) -> None:
    action.complete = {"bash": "_shtab_compgen_files", "zsh": "_files", "tcsh": "f"}


def _add_shared_options(command: argparse.ArgumentParser) -> None:
    names: dict[str, Any] = {"type": values.names, "action": "extend", "metavar": "NAME,..."}
    _completes_files(command.add_argument("scripts", nargs="*", metavar="SCRIPT", help="a .py file or a notebook"))
    command.add_argument("-m", "--module", metavar="MODULE", help="in place of SCRIPT, as for python -m")
    command.add_argument(
        "--include", help="files that the script loads by name", type=values.names, action="extend", metavar="PATH,..."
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


def _add_output_options(command: argparse.ArgumentParser) -> None:
    destination = command.add_mutually_exclusive_group()
    destination.add_argument("--write", action="store_true", help="change the files, and keep the diff for undoing")
    destination.add_argument("-o", "--output", metavar="PATH", help="write a converted copy: a file, or a folder/")
    command.add_argument("--json", action="store_true", help="print one JSON object instead of the diff")


def _add_settings(command: Any) -> None:
    add = command.add_argument
    add("--level", metavar="O0|O1|O2|O3", help="fp32; products in 16 bits (default); activations too; weights too")
    add("--loss-scale", type=values.scale, metavar="N|dynamic", help="a fixed loss scale for fp16 (default: dynamic)")
    switches = {
        "--tf32": "let fp32 products use TF32",
        "--graphs": "replay forward and backward passes from CUDA graphs (default: on)",
        "--adapt": "time a model that gets no CUDA graph, and run it in parts or as written if that is faster",
        "--whole-step": "take the loss into the graphs and the compiled code",
        "--overlap": "copy batches to the GPU while it computes",
        "--channels-last": "run convolutions in the channels_last layout",
        "--cudnn-benchmark": "let cuDNN time its algorithms",
        "--pad-lengths": "pad batches of tokens to a few lengths, so that CUDA graphs and compiled code can be reused",
        "--unpad": "skip padded tokens, and the logits of unlabelled ones, where they provably reach no result",
        "--chunk-loss": "compute a wide output layer and its cross-entropy in chunks, to save the logits' memory",
        "--fuse-backward": "let compiled code go back through norms, GELU and dropout in fewer passes (default: on)",
        "--float8": "multiply in float8 in large linear layers, which changes the arithmetic; implies --compile blocks",
        "--ddp": "let the script run under torchrun, with its batch divided among the ranks",
        "--fsdp": "as --ddp, with the weights, gradients and optimizer state sharded among the ranks",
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
    add("--kernels", choices=KERNELS, help="whose fused norm, loss, backward and Adam kernels run (default: auto)")
    add("--workers", type=values.workers, metavar="N|auto", help="loader workers (default: decided as the script runs)")
    add("--micro-batches", type=values.count, metavar="N", help="split each batch, to save memory")


def _add_convert_options(convert: argparse.ArgumentParser) -> None:
    _add_settings(convert)
    add = convert.add_argument
    add("--reset", action="store_true", default=None, help="start from the defaults, not the script's earlier settings")
    add("--check", action="store_true", help="exit with 1 if a script would change; takes several scripts")
