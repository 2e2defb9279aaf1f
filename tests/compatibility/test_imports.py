"""What a program could import from the first release is still there."""

import importlib

import pytest

from autohalf.old_paths import PATHS
from compatibility.stored import RELEASED

PUBLIC = {module: names for module, *names in map(str.split, (RELEASED / "public_names.txt").read_text().splitlines())}


@pytest.mark.parametrize("old", PATHS)
def test_an_old_path_gives_the_module_itself(old):
    assert importlib.import_module(old) is importlib.import_module(PATHS[old])


@pytest.mark.parametrize("path", PUBLIC)
def test_public_functions_and_classes_are_at_their_old_paths(path):
    module = importlib.import_module(path)
    assert [name for name in PUBLIC[path] if not callable(getattr(module, name, None))] == []
