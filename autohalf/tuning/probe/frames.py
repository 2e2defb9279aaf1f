"""Which line of the script is running."""

import os
import sys
from collections.abc import Iterator
from types import FrameType

import torch

import autohalf

_LIBRARIES = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(autohalf.__file__) + os.sep)


def stack() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame and (frame := frame.f_back):
        yield frame


def scripts_frame() -> FrameType:
    """The innermost that is neither torch's nor autohalf's, or else the outermost."""
    for frame in stack():
        if not frame.f_code.co_filename.startswith(_LIBRARIES):
            break
    return frame
