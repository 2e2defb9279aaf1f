"""`-o`: the converted script as a new file, or all of its sources in a new folder."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from ...common.errors import CommandError, UnusableInput
from ..sources.project_files import ProjectFiles
from .diffs import Change
from .writing import signals_deferred, write_changes


def _targets(project: ProjectFiles, destination: str) -> dict[str, Path]:
    path = Path(os.path.realpath(destination))
    if destination.endswith(("/", os.sep)) or path.is_dir() or not path.suffix:
        return {name: (path / file.path.relative_to(project.root)).resolve() for name, file in project.files.items()}
    return {project.entry: path}


def check_destination(project: ProjectFiles, destination: str) -> None:
    for target in filter(Path.exists, _targets(project, destination).values()):
        if source := next((file for file in project.files.values() if target.samefile(file.path)), None):
            raise UnusableInput(f"-o {destination} would replace {source.name} itself; --write does that")


def write_copy(project: ProjectFiles, changes: Sequence[Change], destination: str) -> list[str]:
    """A file that was there can be brought back as after `--write`."""
    targets, converted = _targets(project, destination), {change.name: change.after for change in changes}
    if others := sorted(converted.keys() - targets.keys()):
        raise CommandError(f"{', '.join(others)} changed too, so -o needs a folder, such as converted/")
    with signals_deferred():
        _write_all(project, targets, converted)
    return [os.path.relpath(target) for target in targets.values()]


def _write_all(project: ProjectFiles, targets: dict[str, Path], converted: dict[str, bytes]) -> None:
    new, replacements = [target for target in targets.values() if not target.exists()], []
    try:
        for name, target in targets.items():
            file = project.files[name]
            if target in new:
                target.parent.mkdir(parents=True, exist_ok=True)
                target.write_bytes(converted.get(name, file.data))
                shutil.copymode(file.path, target)
                target.chmod(target.stat().st_mode | 0o200)
            elif (old := target.read_bytes()) != (data := converted.get(name, file.data)):
                replacements.append(Change(target, os.path.relpath(target), old, data, file.encoding))
        if replacements:
            write_changes(replacements)
    except BaseException:
        for target in filter(Path.exists, new):
            target.unlink()
        raise
