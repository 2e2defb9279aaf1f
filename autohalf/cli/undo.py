"""`autohalf undo`."""

import argparse
from typing import Any

from ..common.errors import UnusableInput
from ..convert.conversion import Converter
from ..convert.output.terminal import deliver, say
from ..convert.output.writing import check_links
from .convert import named_scripts


def add_undo_parser(commands: Any) -> argparse.ArgumentParser:
    parser = commands.add_parser("undo", help="print a diff that takes autohalf's edits out, and keeps your own")
    add = parser.add_argument
    script = add("scripts", nargs="*", metavar="SCRIPT", help="a .py file or a notebook")
    script.complete = {"bash": "_shtab_compgen_files", "zsh": "_files", "tcsh": "f"}
    add("-m", "--module", metavar="MODULE", help="in place of SCRIPT, as for python -m")
    add("--include", type=_paths, action="extend", metavar="PATH,...", help="files that the script loads by name")
    add("--write", action="store_true", help="change the files, and keep the diff")
    add("--json", action="store_true", help="print one JSON object instead of the diff")
    return parser


def _paths(text: str) -> list[str]:
    return [path.strip() for path in text.split(",") if path.strip()]


def undo(arguments: argparse.Namespace) -> None:
    if arguments.script_arguments:
        raise UnusableInput("undo does not run the script, so it takes no script arguments")
    (script,) = named_scripts(arguments)
    converter = Converter(script, is_module=bool(arguments.module), also=arguments.include or ())
    if arguments.write:
        check_links(converter.project)
    result = converter.undo()
    deliver(result.changes, result.notes, as_json=arguments.json, write=arguments.write)
    if not result.changes:
        say("Nothing to undo. What `convert --plain` writes is ordinary PyTorch, which cannot be told from your own.")
