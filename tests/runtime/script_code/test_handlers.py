import contextlib
import sys
import textwrap

import pytest

from autohalf.runtime.script_code.handlers import is_caught_above


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("ask()", False),
        ("try: ask()\nexcept ValueError: pass", True),
        ("try: ask()\nexcept (KeyError, Exception): pass", True),
        ("try: ask()\nexcept: pass", True),
        ("try: ask()\nexcept KeyboardInterrupt: pass", False),
        ("try: ask()\nfinally: len('')", False),
        ("try: import json\nexcept Exception: pass\nwith contextlib.nullcontext(): ask()", False),
        ("with contextlib.suppress(ValueError): ask()", True),
        ("try:\n  with contextlib.nullcontext(): ask()\nexcept ValueError: pass", True),
        ("def inner(): ask()\ntry: inner()\nexcept ValueError: pass", True),
    ],
)
def test_handlers_around_a_call_are_found(source, expected):
    answers = []
    names = {"ask": lambda: answers.append(is_caught_above(sys._getframe())), "contextlib": contextlib}
    exec(compile(textwrap.dedent(source), "train.py", "exec"), names | {"__file__": "train.py"})
    assert answers == [expected]
