"""The commands."""

import argparse
import dataclasses
import difflib
import os
import sys
from collections.abc import Sequence
from typing import Any

from autohalf_rules import RULES

from ..common.errors import CommandError, UnusableInput
from ..convert.conversion import Conversion, Converter, NothingToConvert
from ..convert.output.copies import check_destination, write_copy
from ..convert.output.terminal import deliver, say
from ..recipe import Recipe
from .arguments import parsers
from .configuration import apply_defaults


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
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
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except OSError as error:
        say(f"autohalf: {error}")
        return 1


def _checked_rules(names: list[str] | None) -> list[str]:
    for name in names or ():
        if name not in RULES:
            nearest = difflib.get_close_matches(name, RULES, cutoff=0.4) or RULES
            raise UnusableInput(f"no rule is called {name!r}. Nearest: {', '.join(nearest)}")
    return names or []


def _scripts(arguments: argparse.Namespace) -> list[str]:
    scripts = [*arguments.scripts, *filter(None, [arguments.module])]
    if len(scripts) != 1 and not (arguments.scripts and getattr(arguments, "check", False) and not arguments.module):
        raise UnusableInput("name one script, or one module with -m. The script's own arguments follow a --")
    return scripts


def _converter(script: str, arguments: argparse.Namespace) -> Converter:
    chosen = frozenset(_checked_rules(arguments.select) or RULES) - set(_checked_rules(arguments.ignore))
    converter = Converter(
        script, chosen, is_module=bool(arguments.module), also=arguments.include or (), plain=bool(arguments.plain)
    )
    if arguments.output:
        check_destination(converter.project, arguments.output)
    return converter


def _stated_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    stated = {name: value for name in Recipe().as_dict() if (value := getattr(arguments, name, None)) is not None}
    try:
        Recipe(**stated)
    except ValueError as error:
        raise UnusableInput(str(error)) from error
    return stated


def _deliver(converter: Converter, conversion: Conversion, arguments: argparse.Namespace, **fields: Any) -> None:
    deliver(conversion.changes, conversion.notes, as_json=arguments.json, write=arguments.write, **fields)
    if arguments.output:
        say(f"Wrote {', '.join(write_copy(converter.project, conversion.changes, arguments.output))}.")


def _convert(arguments: argparse.Namespace) -> int:
    if arguments.script_arguments:
        raise UnusableInput("convert does not run the script, so it takes no script arguments")
    scripts, stated, would_change = _scripts(arguments), _stated_settings(arguments), False
    if arguments.check and (arguments.write or arguments.output or (arguments.json and len(scripts) > 1)):
        raise UnusableInput("--check writes nothing, and with --json it takes one script")
    for script in scripts:
        converter = _converter(script, arguments)
        try:
            conversion = converter.convert(converter.recipe_for(stated))
        except NothingToConvert:
            if not arguments.check:
                raise
            conversion = Conversion(Recipe(), [], [])
        _deliver(converter, conversion, arguments)
        would_change |= bool(conversion.changes)
        if not conversion.changes:
            say("Already converted." if any(note.applied for note in conversion.notes) else "Nothing to change.")
    return int(arguments.check and would_change)


def _tune(arguments: argparse.Namespace) -> None:
    from .tune import Request, tune  # Optuna and rich take longer to import than `convert` takes to run

    stated, converter = _stated_settings(arguments), _converter(_scripts(arguments)[0], arguments)
    options = {field.name: getattr(arguments, field.name, None) for field in dataclasses.fields(Request)}
    options["storage"] = options["storage"] or os.environ.get("AUTOHALF_STORAGE")
    given: dict[str, Any] = {name: tuple(v) if isinstance(v, list) else v for name, v in options.items() if v}
    earlier = converter.earlier_recipe()
    conversion, fields = tune(converter, Request(base=Recipe(**stated, ddp=bool(earlier and earlier.ddp)), **given))
    _deliver(converter, conversion, arguments, **fields)


def _report(arguments: argparse.Namespace) -> None:
    from .tune import report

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


def _completion(arguments: argparse.Namespace) -> None:
    import shtab

    print(shtab.complete(parsers()[0], arguments.shell))


_COMMANDS: dict[str, Any] = {
    "convert": _convert,
    "tune": _tune,
    "report": _report,
    "doctor": _doctor,
    "rules": _rules,
    "completion": _completion,
}
