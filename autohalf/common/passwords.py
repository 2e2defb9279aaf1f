"""Keeps a database's password out of what is printed."""

import re

_IN_AUTHORITY = re.compile(r"(//[^/:@\s]*:).*@")
_IN_QUERY = re.compile(r"\b((?:ssl)?pass(?:word|wd)?=|pwd=)[^&\s]*", re.IGNORECASE)


def without_passwords(text: str) -> str:
    return _IN_QUERY.sub(r"\1***", _IN_AUTHORITY.sub(r"\1***@", text))
