"""Runs snippets as a script or as a function's body. These tests need no torch, so any Python can run them."""

import textwrap

from hypothesis import strategies as st

SCOPES = ["script", "function"]


def indented(text, levels=1):
    return textwrap.indent(text, "    " * levels)


def execute(text, scope, **names):
    text = f"def main():\n{indented(text)}\nmain()" if scope == "function" else text
    code = compile(f"import contextlib, sys, time\n{text}", "train.py", "exec")
    exec(code, {"__name__": "__main__", "__file__": "train.py", **names})


def programs(statements):
    """The statements in random branches, loops and handlers. `coin()` decides, and `trip()` raises now and then."""
    forms = [
        "{0}\n{1}",
        "if coin():\n{2}\nelse:\n{3}",
        "for _ in range(3):\n{2}\n    if coin(): break\n{3}",
        "for _ in range(3):\n{2}\n    if coin(): continue\n{3}",
        "try:\n{2}\nexcept KeyError:\n{3}",
        "try:\n{2}\nfinally:\n{3}",
        "with contextlib.suppress(KeyError):\n{2}\n    trip()\n{1}",
    ]

    def combined(parts):
        return st.builds(
            lambda form, a, b: form.format(a, b, indented(a), indented(b)), st.sampled_from(forms), parts, parts
        )

    return st.recursive(st.sampled_from([*statements, "trip()"]), combined, max_leaves=8)


def chance(random):
    def trip():
        if random.random() < 0.3:
            raise KeyError

    return {"coin": lambda: random.random() < 0.5, "trip": trip}
