"""`autohalf convert`, and the steps that `tune` shares with it."""

import argparse
import difflib
import shlex
from typing import Any

from autohalf_rules import RULES

from ..common.errors import UnusableInput
from ..convert.conversion import Conversion, Converter, NothingToConvert
from ..convert.deep_stack import with_deep_stack
from ..convert.fitting import Fitting
from ..convert.output.copies import check_destination, write_copy
from ..convert.output.terminal import deliver, say
from ..convert.output.writing import check_links
from ..recipe import Recipe

_UNSET = {"workers": "auto", "loss_scale": "dynamic"}  # the words that give a number back to the running script


def checked_rules(names: list[str] | None) -> list[str]:
    for name in names or ():
        if name not in RULES:
            nearest = difflib.get_close_matches(name, RULES, cutoff=0.4) or RULES
            raise UnusableInput(f"no rule is called {name!r}. Nearest: {', '.join(nearest)}")
    return names or []


def named_scripts(arguments: argparse.Namespace) -> list[str]:
    scripts = [*arguments.scripts, *filter(None, [arguments.module])]
    if len(scripts) != 1 and not (arguments.scripts and getattr(arguments, "check", False) and not arguments.module):
        raise UnusableInput("name one script, or one module with -m. The script's own arguments follow a --")
    return scripts


def converter_for(script: str, arguments: argparse.Namespace) -> Converter:
    chosen = frozenset(checked_rules(arguments.select) or RULES) - set(checked_rules(arguments.ignore))
    converter = Converter(
        script, chosen, is_module=bool(arguments.module), also=arguments.include or (), plain=bool(arguments.plain)
    )
    if arguments.write:
        check_links(converter.project)
    if arguments.output:
        check_destination(converter.project, arguments.output)
    return converter


def stated_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    stated = {name: value for name in Recipe().as_dict() if (value := getattr(arguments, name, None)) is not None}
    stated |= {name: None for name, word in _UNSET.items() if stated.get(name) == word}
    stated |= {"takeover": False} if arguments.keep_precision else {}
    try:
        Recipe(**stated)
    except ValueError as error:
        raise UnusableInput(str(error)) from error
    return stated


def needed_for_float8(recipe: Recipe, stated: dict[str, Any]) -> dict[str, Any]:
    """Only compiled code uses float8. Compiling is implied where the user has left it open."""
    is_open = recipe.compile == "off" and "compile" not in stated and recipe.micro_batches == 1 and not recipe.fsdp
    return {"compile": "blocks"} if stated.get("float8") and is_open else {}


def _runs_in_bf16(converter: Converter, recipe: Recipe) -> bool:
    fitted = with_deep_stack(lambda: Fitting(converter.analysis, converter.rules, recipe, plain=converter.plain).recipe)
    return not converter.plain and fitted.level != "O0" and fitted.dtype != "fp16"


def deliver_conversion(
    converter: Converter, conversion: Conversion, arguments: argparse.Namespace, **fields: Any
) -> None:
    deliver(conversion.changes, conversion.notes, as_json=arguments.json, write=arguments.write, **fields)
    if arguments.write and conversion.changes and not converter.plain:
        say(f"After edits of your own: autohalf undo {shlex.join(converter.project.command)} --write")
    if arguments.output:
        say(f"Wrote {', '.join(write_copy(converter.project, conversion.changes, arguments.output))}.")


def convert(arguments: argparse.Namespace) -> int:
    if arguments.script_arguments:
        raise UnusableInput("convert does not run the script, so it takes no script arguments")
    scripts, stated, would_change = named_scripts(arguments), stated_settings(arguments), False
    if stated.get("unpad") or stated.get("chunk_loss"):  # without its loss, all that a model returns counts as read
        stated.setdefault("whole_step", True)
    if arguments.check and (arguments.write or arguments.output or (arguments.json and len(scripts) > 1)):
        raise UnusableInput("--check writes nothing, and with --json it takes one script")
    for script in scripts:
        converter = converter_for(script, arguments)
        try:
            recipe = converter.recipe_for(stated, reset=bool(arguments.reset), adaptive=True)
            if (implied := needed_for_float8(recipe, stated)) and _runs_in_bf16(converter, recipe):
                recipe = converter.recipe_for(stated | implied, reset=bool(arguments.reset), adaptive=True)
            conversion = converter.convert(recipe, last=True)
        except NothingToConvert:
            if not arguments.check:
                raise
            conversion = Conversion(Recipe(), [], [])
        deliver_conversion(converter, conversion, arguments)
        would_change |= bool(conversion.changes)
        if not conversion.changes:
            say("Already converted." if any(note.applied for note in conversion.notes) else "Nothing to change.")
    return int(arguments.check and would_change)
