"""`[tool.autohalf]` in pyproject.toml: the project's own defaults for the command line's options."""

import argparse
import difflib
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..common.errors import UnusableInput
from .arguments import searched_options

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

# A file that comes with a cloned project must not decide what gets written or exposed.
_ONLY_ON_THE_COMMAND_LINE = {
    "write", "output", "check", "json", "fresh", "allow-unprotected", "allow-write", "allow-upload", "storage",
    "module", "help", "as-is",
}  # fmt: skip
LARGEST_FILE = 1_000_000


def apply_defaults(commands: Mapping[str, argparse.ArgumentParser], chosen: str, arguments: argparse.Namespace) -> None:
    """Fills in the options that the command line left out, which are those that are None."""
    path, table = _nearest_table()
    options = {name: _options_of(parser) for name, parser in commands.items()}
    known = {key: action for actions in options.values() for key, action in actions.items()}
    for written, value in table.items():
        where, key = f"{path}: [tool.autohalf] {written}", written.replace("_", "-")
        if key in _ONLY_ON_THE_COMMAND_LINE:
            raise UnusableInput(f"{where} can only be given on the command line")
        if key not in known:
            nearest = difflib.get_close_matches(key, known.keys() - _ONLY_ON_THE_COMMAND_LINE)
            raise UnusableInput(f"{where} is not an option{f'. Nearest: {nearest[0]}' if nearest else ''}")
        try:
            parsed = _parsed(known[key], value)
        except (argparse.ArgumentTypeError, ValueError) as error:
            raise UnusableInput(f"{where}: {error}") from error
        if key == "include":
            parsed = [os.path.join(os.path.dirname(path), pattern) for pattern in parsed]
        # A project's level for `convert` should not narrow the search, or replace a converted script's in `explain`.
        is_taken = key in options[chosen] and (chosen == "convert" or known[key].dest not in searched_options())
        if is_taken and getattr(arguments, known[key].dest) is None:
            setattr(arguments, known[key].dest, parsed)


def _nearest_table() -> tuple[str, dict[str, Any]]:
    for path in (folder / "pyproject.toml" for folder in (Path.cwd(), *Path.cwd().parents)):
        if os.path.isfile(path):
            name = os.path.relpath(path)
            with open(path, "rb") as file:
                data = file.read(LARGEST_FILE)
            try:
                # A file that does not mention autohalf is not ours to find fault with.
                tools = tomllib.loads(data.decode("utf-8-sig")).get("tool", {}) if b"autohalf" in data else {}
            except (ValueError, RecursionError) as error:
                raise UnusableInput(f"{name} is not valid TOML: {error}") from error
            table = tools.get("autohalf", {}) if isinstance(tools, dict) else {}
            if not isinstance(table, dict):
                raise UnusableInput(f"{name}: tool.autohalf must be a table")
            return name, table
    return "", {}


def _options_of(parser: argparse.ArgumentParser) -> dict[str, argparse.Action]:
    flags = ((flag, action) for action in parser._actions for flag in action.option_strings)
    return {flag[2:]: action for flag, action in flags if flag.startswith("--") and not flag.startswith("--no-")}


def _parsed(action: argparse.Action, value: Any) -> Any:
    if action.nargs == 0:
        if not isinstance(value, bool):
            raise ValueError(f"{value!r} is neither true nor false")
        return value
    takes_several = isinstance(action, argparse._AppendAction)
    items = value if isinstance(value, list) and takes_several else [value]
    if not all(isinstance(item, str | int | float) and not isinstance(item, bool) for item in items):
        raise ValueError(f"{value!r} is not a {'list of names' if takes_several else 'word or a number'}")
    if any("\0" in str(item) for item in items):
        raise ValueError("it holds a NUL character")
    converted = [action.type(str(item)) if callable(action.type) else str(item) for item in items]
    if action.choices and converted[0] not in action.choices:
        raise ValueError(f"{value!r} is not one of {', '.join(action.choices)}")
    return [name for names in converted for name in names] if takes_several else converted[0]
