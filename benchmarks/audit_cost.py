"""Measures what share of a long run of bert_mrpc goes on audits, under the settings that `tune` picks for it.

Two whole runs differ by more than the audits cost, so each audit is timed on its own, with the GPU synchronised.
Compiling counts towards neither the audits nor the run. An audit is often the first to run a kernel that the script is
about to load anyway, so a short run without audits goes first. What only audits load or compile still counts.
"""

import argparse
import contextlib
import functools
import gc
import json
import os
import platform
import runpy
import sys
import tempfile
from pathlib import Path

import torch
from side_by_side import autohalf as command
from timed_run import now
from torch.optim.optimizer import register_optimizer_step_post_hook
from workloads import copy_scripts

import autohalf
from autohalf.runtime.audit import schedule
from autohalf.runtime.audit.precision import PrecisionAudit
from autohalf.runtime.executors.compiled import Compiled
from autohalf.runtime.executors.compiled_blocks import CompiledBlocks
from autohalf.runtime.executors.cuda_graph import CudaGraph

RECIPE = "--level O3 --dtype bf16 --kernels autohalf --graphs --whole-step --overlap --compile blocks"
REHEARSED_STEPS = 350  # three evaluations, by which time theirs is captured too


class Finished(BaseException):
    pass


def clock() -> float:
    """It stands still while torch.compile works."""
    return now() - torch._dynamo.utils.calculate_time_spent()["total_wall_time"]


def time_audits(executor: type, seconds: list[float]) -> None:
    plain = executor._audit

    @functools.wraps(plain)
    def audit(*args) -> None:
        started = clock()
        plain(*args)
        seconds.append(round(clock() - started, 3))

    executor._audit = audit


def time_releases(seconds: list[float]) -> None:
    """Of the memory that an audit has taken."""
    plain = torch.cuda.empty_cache

    def empty_cache() -> None:
        if sys._getframe(1).f_globals is not vars(schedule):
            return plain()
        started = clock()
        plain()
        return seconds.append(round(clock() - started, 3))

    torch.cuda.empty_cache = empty_cache


def train(steps: int, arguments: list[str], audit: str) -> float:
    """Returns the seconds from the first update to the last."""
    done, started = 0, 0.0

    def after_update(*_: object) -> None:
        nonlocal done, started
        done, started = done + 1, started or clock()  # the first audit comes after the first step
        if done == steps:
            raise Finished

    command(Path.cwd(), "convert", "bert_mrpc.py", *RECIPE.split(), audit)
    sys.argv, sys.path[0] = ["bert_mrpc.py", "--epochs", str(steps), *arguments], os.getcwd()
    with register_optimizer_step_post_hook(after_update), contextlib.suppress(Finished):
        runpy.run_path("bert_mrpc.py", run_name="__main__")
    return clock() - started


def measure(steps: int, arguments: list[str], *, rehearses: bool) -> dict:
    if rehearses:
        train(min(steps, REHEARSED_STEPS), arguments, "--no-audit")
        autohalf.reset()
        gc.collect()
    audits = {executor: [] for executor in (PrecisionAudit, CudaGraph, Compiled, CompiledBlocks)}
    for executor, seconds in audits.items():
        time_audits(executor, seconds)
    time_releases(releases := [])
    run_s = train(steps, arguments, "--audit")
    audits_s = sum(map(sum, audits.values())) + sum(releases)
    return {
        "steps": steps,
        "run_s": round(run_s, 2),
        "audits_s": round(audits_s, 2),
        "share": round(audits_s / (run_s - audits_s), 4),
        "each_audit_s": {executor.__name__: seconds for executor, seconds in audits.items() if seconds},
        "each_release_s": releases,
        "rehearsed": rehearses,
        "events": autohalf.report()["events"],
        "notes": autohalf.report()["notes"],
        "device": torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu",
        "torch": torch.__version__,
        "python": platform.python_version(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--small", action="store_true", help="try the benchmark itself on a CPU")
    parser.add_argument("--cold", action="store_true", help="leave out the short run without audits")
    parser.add_argument("--output", type=Path, default=Path(__file__).parent / "results" / "audit_cost.json")
    options = parser.parse_args()
    output = options.output.resolve()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(copy_scripts(Path(scratch)))
        figures = measure(options.steps, ["--small"] * options.small, rehearses=not options.cold)
    output.write_text(json.dumps(figures, indent=1) + "\n")
    print(f"audits took {figures['audits_s']} s of {figures['run_s']} s, and added {figures['share']:.2%}")


if __name__ == "__main__":
    main()
