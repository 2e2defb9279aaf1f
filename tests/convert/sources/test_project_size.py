"""Only what a script can reach is read, and past the limits `convert` stops with a message."""

import pytest

from autohalf.common.errors import UnusableInput
from autohalf.convert.conversion import Converter
from helpers import write

TRAINING = "import torch\n{}\nfor x in data:\n    loss = model(x)\n    loss.backward()\n"


@pytest.mark.parametrize(("limit", "value"), [("MAX_FILES", 5), ("MAX_PROJECT_BYTES", 400)])
def test_too_much_code_gets_an_error_that_names_the_folder(limit, value, project, monkeypatch):
    monkeypatch.setattr(f"autohalf.convert.sources.project_files.{limit}", value)
    write({f"zoo/net{index}.py": "width = 1\n" * 5 for index in range(10)})
    write({"train.py": TRAINING.format("import " + ", ".join(f"zoo.net{index}" for index in range(10)))})
    with pytest.raises(UnusableInput, match=r"too much code.*most files are in zoo/"):
        Converter("train.py")
