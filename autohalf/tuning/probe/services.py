"""Keeps the script from publishing anything, also where its process was forked and never ran sitecustomize."""

from ..sandbox.uploads import guard


def keep_off() -> None:
    guard.install()
