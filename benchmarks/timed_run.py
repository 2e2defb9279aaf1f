"""Runs a script and times its updates: `timed_run.py RESULT PAUSE WARM_UP TIMED SCRIPT [arguments]`.

After PAUSE updates it waits for a line on standard input, so that several scripts can start and compile side by side
and still be timed one at a time.
"""

import json
import os
import runpy
import sys
import time
from pathlib import Path

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook


class Timer:
    def __init__(self, result: Path, pause: int, warm_up: int, timed: int) -> None:
        self.result, self.pause, self.warm_up, self.timed = result, pause, warm_up, timed
        self.losses: list[list[torch.Tensor]] = [[]]
        self.started = self.timed_from = 0.0
        self.plain_backward, torch.autograd.backward = torch.autograd.backward, self.backward
        self.plain_init = torch.optim.Optimizer.__init__
        torch.optim.Optimizer.__init__ = lambda *args, **kwargs: self.start(*args, **kwargs)  # type: ignore[method-assign]
        register_optimizer_step_post_hook(self.after_update)

    def start(self, *args, **kwargs) -> None:
        """Every script makes its optimizer just before its loop."""
        self.plain_init(*args, **kwargs)
        self.started = now()

    def backward(self, loss: torch.Tensor, *args, **kwargs) -> None:
        self.losses[-1].append(loss.detach().clone())
        self.plain_backward(loss, *args, **kwargs)

    def after_update(self, *_: object) -> None:
        steps = len(self.losses)
        if steps == self.pause:
            paused = now()
            torch.cuda.empty_cache()
            self.result.with_suffix(".ready").touch()
            sys.stdin.readline()
            self.started += now() - paused
        if steps == self.warm_up:
            self.timed_from = now()
        if steps == self.warm_up + self.timed:
            self.finish((now() - self.timed_from) / self.timed)
        self.losses.append([])

    def finish(self, step_s: float) -> None:
        figures = {
            "step_ms": 1000 * step_s,
            "startup_s": max(0.0, self.timed_from - self.started - self.warm_up * step_s),
            "peak_allocated": torch.cuda.max_memory_allocated() if torch.cuda.is_initialized() else 0,
            "peak_reserved": torch.cuda.max_memory_reserved() if torch.cuda.is_initialized() else 0,
            "losses": [round(float(sum(parts)), 4) for parts in self.losses],
            "device": torch.cuda.get_device_name() if torch.cuda.is_initialized() else "cpu",
            "torch": torch.__version__,
        }
        self.result.write_text(json.dumps(figures))
        os._exit(0)


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def main(timer: type[Timer] = Timer) -> None:
    timer(Path(sys.argv[1]), *map(int, sys.argv[2:5]))
    sys.argv, sys.path[0] = sys.argv[5:], os.getcwd()
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
