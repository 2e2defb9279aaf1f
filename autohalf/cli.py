"""The command line."""

import argparse
import difflib
import math
import os
import re
import sys
from collections.abc import Sequence

from autohalf_rules import RULES

from . import __version__
from .conversion import Converter
from .errors import CommandError, UnusableInput
from .output import deliver, say
from .recipe import COMPILE, DTYPES, KERNELS, Recipe


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    own = words[: words.index("--")] if "--" in words else words
    arguments = _parser().parse_args(own)
    arguments.script_arguments = words[len(own) + 1 :]
    try:
        arguments.run(arguments)
    except CommandError as error:
        say(f"autohalf: {error}")
        return error.exit_status
    except KeyboardInterrupt:
        say("autohalf: interrupted")
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except OSError as error:
        say(f"autohalf: {error}")
        return 1
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="autohalf", description="Make a PyTorch training script faster.")
    parser.add_argument("--version", action="version", version=f"autohalf {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    convert = commands.add_parser("convert", help="print a diff with every rewrite that is safe without a measurement")
    convert.set_defaults(run=_convert)
    _add_shared_options(convert)
    convert.add_argument(
        "--level", metavar="O0|O1|O2|O3", help="fp32; products in 16 bits (default); activations too; weights too"
    )
    convert.add_argument(
        "--loss-scale", type=_positive, metavar="N", help="a fixed loss scale for fp16 (default: dynamic)"
    )
    for flag, meaning in (
        ("--tf32", "let fp32 products use TF32"),
        ("--graphs", "replay forward and backward passes from CUDA graphs"),
        ("--whole-step", "take the loss into the graphs and the compiled code"),
        ("--overlap", "copy batches to the GPU while it computes"),
        ("--channels-last", "run convolutions in the channels_last layout"),
        ("--cudnn-benchmark", "let cuDNN time its algorithms"),
    ):
        convert.add_argument(flag, action="store_true", default=None, help=meaning)
    convert.add_argument("--compile", choices=COMPILE, help="torch.compile repeated blocks or all (default: off)")
    convert.add_argument(
        "--kernels", choices=KERNELS, help="whose fused norm, loss and Adam kernels run (default: auto)"
    )
    convert.add_argument(
        "--workers", type=int, metavar="N", help="loader workers (default: decided as the script runs)"
    )
    convert.add_argument("--micro-batches", type=_count, metavar="N", help="split each batch, to save memory")

    tune = commands.add_parser(
        "tune",
        help="time short trials of the script and print the fastest diff that trains the same",
        usage="autohalf tune SCRIPT [options] [-- script arguments]",
    )
    tune.set_defaults(run=_tune)
    _add_shared_options(tune)
    tune.add_argument("--trials", type=_count, default=20, metavar="N", help="recipes to try (default: 20)")
    tune.add_argument("--trial-timeout", type=_positive, default=300.0, metavar="SECONDS", help="default: 300")
    tune.add_argument(
        "--run-steps", type=_count, metavar="N", help="updates in the real run, so that start-up time counts too"
    )
    tune.add_argument("--max-memory", type=_size, metavar="SIZE", help="such as 16GB; a tenth of it is kept free")
    tune.add_argument("--verify-steps", type=_count, metavar="N", help="compare the winner's losses over N steps")
    tune.add_argument("--allow-batch-change", action="store_true", help="also try a larger effective batch")
    tune.add_argument("--fresh", action="store_true", help="start a new study instead of resuming one")
    tune.add_argument(
        "--protection",
        choices=("auto", "overlay", "copy", "unenforced"),
        default="auto",
        help="how trials are kept from your files (default: the best that this machine allows)",
    )
    tune.add_argument("--allow-unprotected", action="store_true", help="go on where the kernel cannot enforce that")
    tune.add_argument(
        "--allow-write", type=_folder, action="append", metavar="FOLDER", help="let trials really change this folder"
    )

    report = commands.add_parser("report", help="show a finished study again, and write it as one HTML page")
    report.set_defaults(run=_report)
    report.add_argument("study", nargs="?", metavar="STUDY", help="its folder (default: the latest)")
    report.add_argument("-o", "--output", metavar="FILE", help="default: report.html in the study's folder")

    doctor = commands.add_parser("doctor", help="name what keeps this machine from its expected speed")
    doctor.set_defaults(run=_doctor)

    rules = commands.add_parser("rules", help="list the rules, or explain some")
    rules.set_defaults(run=_rules)
    rules.add_argument("names", nargs="*", metavar="RULE")
    return parser


def _add_shared_options(command: argparse.ArgumentParser) -> None:
    names = {"type": _names, "action": "extend", "metavar": "NAME,..."}
    command.add_argument("script", metavar="SCRIPT")
    command.add_argument("--dtype", choices=DTYPES, help="auto: bf16 or fp16 to suit the GPU, fp32 on a CPU")
    for flag, meaning in (
        ("--black-list", "ops, module classes or module paths to keep in fp32"),
        ("--white-list", "the same, to force into 16 bits"),
        ("--select", "apply only these rules"),
        ("--ignore", "leave these rules out"),
    ):
        command.add_argument(flag, help=meaning, **names)  # type: ignore[arg-type]
    command.add_argument("--write", action="store_true", help="change the files, and keep the diff for undoing")
    command.add_argument("--json", action="store_true", help="print one JSON object instead of the diff")


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def _positive(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 up")
    return int(text)


def _size(text: str) -> int:
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) ?([MGT])(i?)B?", text.strip(), re.IGNORECASE)) or not float(
        match[1]
    ):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 16GB, 16GiB or 800MB")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** (2 + "MGT".index(match[2].upper())))


def _folder(text: str) -> str:
    if not os.path.isdir(path := os.path.realpath(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a folder")
    return path


def _checked_rules(names: list[str] | None) -> list[str]:
    for name in names or ():
        if name not in RULES:
            nearest = difflib.get_close_matches(name, RULES, cutoff=0.4) or RULES
            raise UnusableInput(f"no rule is called {name!r}. Nearest: {', '.join(nearest)}")
    return names or []


def _converter(arguments: argparse.Namespace) -> Converter:
    chosen = frozenset(_checked_rules(arguments.select) or RULES) - set(_checked_rules(arguments.ignore))
    return Converter(arguments.script, chosen)


def _stated_recipe(arguments: argparse.Namespace) -> Recipe | None:
    stated = {name: value for name in Recipe().as_dict() if (value := getattr(arguments, name, None)) is not None}
    try:
        return Recipe(**stated) if stated else None
    except ValueError as error:
        raise UnusableInput(str(error)) from error


def _convert(arguments: argparse.Namespace) -> None:
    if arguments.script_arguments:
        raise UnusableInput("convert does not run the script, so it takes no script arguments")
    stated, converter = _stated_recipe(arguments), _converter(arguments)
    conversion = converter.convert(stated or converter.earlier_recipe() or Recipe())
    deliver(conversion.changes, conversion.notes, as_json=arguments.json, write=arguments.write)
    if not conversion.changes:
        say("Already converted." if any(note.applied for note in conversion.notes) else "Nothing to change.")


def _tune(arguments: argparse.Namespace) -> None:
    from .tuning.command import Request, tune  # Optuna and rich take longer to import than `convert` takes to run

    request = Request(
        base=_stated_recipe(arguments) or Recipe(),
        script_arguments=tuple(arguments.script_arguments),
        trials=arguments.trials,
        timeout=arguments.trial_timeout,
        protection=arguments.protection,
        allow_unprotected=arguments.allow_unprotected,
        allowed_writes=tuple(arguments.allow_write or ()),
        run_steps=arguments.run_steps,
        max_memory=arguments.max_memory,
        verify_steps=arguments.verify_steps,
        may_change_batch=arguments.allow_batch_change,
        fresh=arguments.fresh,
    )
    tune(_converter(arguments), request, as_json=arguments.json, write=arguments.write)


def _report(arguments: argparse.Namespace) -> None:
    from .tuning.command import report

    report(arguments.study, arguments.output)


def _doctor(arguments: argparse.Namespace) -> None:
    from .doctor import doctor

    doctor()


def _rules(arguments: argparse.Namespace) -> None:
    if names := _checked_rules(arguments.names):
        print("\n".join(f"{name}: {RULES[name].explanation}" for name in names), end="")
        return
    for rule in RULES.values():
        print(f"{rule.name:<19}{rule.summary}")
    print("\n`autohalf rules NAME` explains one. `# autohalf: ignore[NAME]` switches it off for a line or a block.")
