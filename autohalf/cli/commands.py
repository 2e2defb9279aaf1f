"""The commands."""

import argparse
import sys
from collections.abc import Sequence
from typing import Any

from autohalf_rules import RULES

from ..common.errors import CommandError
from ..convert.output.terminal import reader_may_leave, replace_closed_streams, say
from .arguments import parsers
from .configuration import apply_defaults
from .convert import checked_rules, convert, deliver_conversion
from .undo import undo


def main(argv: Sequence[str] | None = None) -> int:
    replace_closed_streams()
    try:
        with reader_may_leave(sys.stdout):
            return _run(list(sys.argv[1:] if argv is None else argv))
    except OSError as error:
        say(f"autohalf: {error}")
    return 1


def _run(words: list[str]) -> int:
    own = words[: words.index("--")] if "--" in words else words
    parser, configurable = parsers()
    arguments = parser.parse_args(own)
    arguments.script_arguments = words[len(own) + 1 :]
    try:
        if arguments.command in configurable:
            apply_defaults(configurable, arguments.command, arguments)
        return _COMMANDS[arguments.command](arguments) or 0
    except CommandError as error:
        say(f"autohalf: {error}")
        return error.exit_status
    except KeyboardInterrupt:
        say("autohalf: interrupted")
        return 130


def _tune(arguments: argparse.Namespace) -> None:
    _require_posix("tune")
    from .target import target_of  # Optuna and rich take longer to import than `convert` takes to run
    from .tune import tune

    converter, request, protection, budget = target_of(arguments)
    conversion, fields = tune(converter, request, protection, budget)
    deliver_conversion(converter, conversion, arguments, **fields)


def _explain(arguments: argparse.Namespace) -> None:
    _require_posix("explain")
    from .explain import explain

    explain(arguments)


def _report(arguments: argparse.Namespace) -> None:
    _require_posix("report")
    from .tune import report

    report(arguments.study, arguments.output)


def _require_posix(command: str) -> None:
    if sys.platform == "win32":
        raise CommandError(f"{command} needs Linux or macOS; on Windows, run it in WSL. `autohalf convert` works here")


def _doctor(arguments: argparse.Namespace) -> None:
    from .doctor import doctor

    doctor()


def _rules(arguments: argparse.Namespace) -> None:
    if names := checked_rules(arguments.names):
        print("\n".join(f"{name}: {RULES[name].explanation}" for name in names), end="")
        return
    for rule in RULES.values():
        print(f"{rule.name:<19}{rule.summary}")
    print("\n`autohalf rules NAME` explains one. `# autohalf: ignore[NAME]` switches it off for a line or a block.")


def _completion(arguments: argparse.Namespace) -> None:
    import shtab

    print(shtab.complete(parsers()[0], arguments.shell))


_COMMANDS: dict[str, Any] = {
    "convert": convert,
    "undo": undo,
    "tune": _tune,
    "explain": _explain,
    "report": _report,
    "doctor": _doctor,
    "rules": _rules,
    "completion": _completion,
}
