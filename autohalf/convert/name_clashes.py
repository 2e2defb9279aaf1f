"""Refuses a project in which `import autohalf` would not give the runtime."""

import os
import sys
from importlib.machinery import PathFinder

from autohalf_rules import Analysis

from ..common.errors import CommandError
from .sources.project_files import ProjectFiles


def require_our_name(project: ProjectFiles, analysis: Analysis) -> None:
    if path := _shadowing_path(str(project.first_on_path)):
        raise CommandError(
            f"the converted script's `import autohalf` would load {os.path.relpath(path)} instead of autohalf; "
            "rename that, or use --plain"
        )
    for source in analysis.project.sources.values():
        if node := source.names_like_ours.get(source.runtime_alias):
            raise CommandError(
                f"{source.path}:{getattr(node, 'lineno', 1)}: {source.runtime_alias} is also the name under which this "
                "file imports autohalf; rename one of the two"
            )


def _shadowing_path(folder: str) -> str | None:
    """A folder without `__init__.py` only comes first where autohalf is installed through an import hook."""
    if not any(os.path.exists(os.path.join(folder, name)) for name in ("autohalf", "autohalf.py")):
        return None
    spec = PathFinder.find_spec("autohalf", [folder, *sys.path])
    if spec is None:
        return None
    path = next(iter(spec.submodule_search_locations or ()), spec.origin or "")
    is_a_copy_of_ours = os.path.isfile(os.path.join(path, "recipe.py")) and os.path.isdir(os.path.join(path, "runtime"))
    return None if is_a_copy_of_ours else path
