"""Measures what share of a long run of bert_mrpc goes on audits, under the settings that `tune` picks for it.

Two whole runs differ by more than the audits cost, so each audit is timed on its own, with the GPU synchronised.
Compiling counts towards neither the audits nor the run.
"""

import argparse
import functools
import json
import os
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
from autohalf.runtime.audit.precision import PrecisionAudit
from autohalf.runtime.executors.compiled import Compiled
from autohalf.runtime.executors.compiled_blocks import CompiledBlocks
from autohalf.runtime.executors.cuda_graph import CudaGraph

RECIPE = "--level O3 --dtype bf16 --kernels autohalf --graphs --whole-step --overlap --compile blocks"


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


def measure(steps: int, arguments: list[str]) -> dict:
    audits = {executor: [] for executor in (PrecisionAudit, CudaGraph, Compiled, CompiledBlocks)}
    for executor, seconds in audits.items():
        time_audits(executor, seconds)
    done, started = 0, 0.0

    def after_update(*_: object) -> None:
        nonlocal done, started
        done, started = done + 1, started or clock()  # the first audit comes after the first step
        if done == steps:
            raise Finished

    register_optimizer_step_post_hook(after_update)
    sys.argv, sys.path[0] = ["bert_mrpc.py", "--epochs", str(steps), *arguments], os.getcwd()
    try:
        runpy.run_path("bert_mrpc.py", run_name="__main__")
    except Finished:
        run_s, audits_s = clock() - started, sum(map(sum, audits.values()))
    return {
        "steps": steps,
        "run_s": round(run_s, 2),
        "audits_s": round(audits_s, 2),
        "share": round(audits_s / (run_s - audits_s), 4),
        "each_audit_s": {executor.__name__: seconds for executor, seconds in audits.items() if seconds},
        "events": autohalf.report()["events"],
        "notes": autohalf.report()["notes"],
        "device": torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu",
        "torch": torch.__version__,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--small", action="store_true", help="try the benchmark itself on a CPU")
    parser.add_argument("--output", type=Path, default=Path(__file__).parent / "results" / "audit_cost.json")
    options = parser.parse_args()
    output = options.output.resolve()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(copy_scripts(Path(scratch)))
        command(Path(scratch), "convert", "bert_mrpc.py", *RECIPE.split())
        figures = measure(options.steps, ["--small"] * options.small)
    output.write_text(json.dumps(figures, indent=1) + "\n")
    print(f"audits took {figures['audits_s']} s of {figures['run_s']} s, and added {figures['share']:.2%}")


if __name__ == "__main__":
    main()
