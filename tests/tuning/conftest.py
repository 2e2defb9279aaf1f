import functools
from pathlib import Path

import pytest

from autohalf.errors import CommandError
from autohalf.tuning.sandbox.launch import choose_protection


@functools.cache
def _unavailable(kind, folder):
    try:
        choose_protection(kind, Path(folder), allow_unprotected=False)
    except CommandError as error:
        return str(error)
    return None


@pytest.fixture(params=["overlay", "copy"])
def protection(request, tmp_path_factory):
    if reason := _unavailable(request.param, tmp_path_factory.getbasetemp()):
        pytest.skip(reason)
    return request.param
