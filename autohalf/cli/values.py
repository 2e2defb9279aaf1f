"""The kinds of value that options take, as argparse types."""

import argparse
import math
import os
import re


def names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def positive(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")


def scale(text: str) -> float | str:
    return text if text == "dynamic" else positive(text)


def workers(text: str) -> int | str:
    try:
        return text if text == "auto" else int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is neither a whole number nor auto") from None


def count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 up")
    return int(text)


def size(text: str) -> int:
    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([MGT])(i?)B?", text.strip(), re.IGNORECASE | re.ASCII)
    if not match or not float(match[1]):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 16GB, 16GiB or 800MB")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** (2 + "MGT".index(match[2].upper())))


def folder(text: str) -> str:
    if not os.path.isdir(path := os.path.realpath(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a folder")
    return path
