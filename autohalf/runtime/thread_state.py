"""Where the current thread is: outside a block, inside one, or inside a model that a block called."""

import threading
from typing import Any


class ThreadState(threading.local):
    def __init__(self) -> None:
        self.blocks = 0
        self.mode: Any = None  # the PrecisionMode of the running model


thread = ThreadState()
