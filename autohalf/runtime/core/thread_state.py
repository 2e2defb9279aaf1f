"""Where the current thread is: outside a block, inside one, or inside a model that a block called."""

import threading
from typing import Any


class ThreadState(threading.local):
    def __init__(self) -> None:
        self.blocks = 0
        self.mode: Any = None  # the PrecisionMode of the running model
        self.logits = 0  # the id of the frame whose block says that its results go to a cross-entropy
        self.step: Any = None  # inside a `whole_step` that is watched or captured: the models that it has called
        self.has_rare_shape = False  # inside a `whole_step` that is compiled, but not for these arguments
        self.substituted = False  # the models' weights may be 16-bit stand-ins


thread = ThreadState()
