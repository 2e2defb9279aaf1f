"""Times each workload as written, under two recipes applied by hand, after `convert` and after `tune`."""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from workloads import HERE, WORKLOADS, Workload, apply_by_hand, copy_scripts

VARIANTS = ("fp32", "documented", "expert", "convert", "tune")
COMPILED = ("expert", "tune")
EAGER_WARM_UP = 10


class Run:
    """A script that has been started with cold caches, and waits for its turn to be timed."""

    def __init__(self, workload: Workload, folder: Path, arguments: list[str], *, compiles: bool, short: bool) -> None:
        self.result, self.log = folder / "figures.json", folder / "output.txt"
        warm_up = min(workload.warm_up, EAGER_WARM_UP) if short else workload.warm_up
        # A loader's workers run ahead during the pause, and the steps after it use that lead up.
        pause = max(8, warm_up - 40) if compiles else 1
        counts = map(str, (pause, warm_up, workload.timed))
        caches = {"TORCHINDUCTOR_CACHE_DIR": str(folder / ".inductor"), "TRITON_CACHE_DIR": str(folder / ".triton")}
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, HERE / "timed_run.py", self.result, *counts, workload.script, *arguments],
                cwd=folder,
                env=os.environ | caches,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def wait_until_ready(self) -> None:
        while self.process.poll() is None and not self.result.with_suffix(".ready").exists():
            time.sleep(0.1)

    def time(self) -> dict:
        self.process.communicate(b"\n")
        self.stop()
        output = self.log.read_text().splitlines()
        if not self.result.exists():
            return {"error": output[-12:]}
        return json.loads(self.result.read_text()) | {
            "notes": [line for line in output if line.startswith("autohalf:")]
        }

    def stop(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)


def autohalf(folder: Path, *arguments: str) -> dict:
    command = [sys.executable, "-m", "autohalf", arguments[0], "--write", "--json", *arguments[1:]]
    return json.loads(subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, check=True).stdout)


def tune(workload: Workload, trials: int, arguments: list[str]) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        study = autohalf(copy_scripts(Path(folder)), "tune", workload.script, "--trials", str(trials), "--", *arguments)
    del study["notes"]
    return study | {"seconds": round(time.perf_counter() - started)}


def start(workload: Workload, variant: str, folder: Path, arguments: list[str], study: dict | None) -> Run:
    copy_scripts(folder)
    if variant in ("documented", "expert"):
        apply_by_hand(workload, folder, expert=variant == "expert")
        arguments = [*arguments, *workload.documented_arguments]
        arguments += workload.expert_arguments if variant == "expert" else ()
    elif variant == "convert":
        autohalf(folder, "convert", workload.script)
    elif variant == "tune" and study and study["diff"]:
        subprocess.run(["git", "apply"], cwd=folder, input=study["diff"], text=True, check=True)
    if variant == "tune" and study:
        arguments = study["best"]["args"]
    elif variant != "fp32":
        arguments = [*arguments, *workload.best_arguments]
    short = variant == "fp32" and not workload.best_arguments
    return Run(workload, folder, arguments, compiles=variant in COMPILED, short=short)


def time_together(pairs: list[tuple[str, str]], extra: list[str], output: Path) -> dict[tuple[str, str], dict]:
    """These variants of these workloads start and compile side by side, and are then timed one at a time."""
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        runs, figures = {}, {}
        for name, variant in pairs:
            workload, study = WORKLOADS[name], json.loads((output / f"{name}.tuning.json").read_text())
            run = start(workload, variant, Path(scratch, name, variant), [*workload.arguments, *extra], study)
            stack.callback(runs.setdefault((name, variant), run).stop)
        for run in runs.values():
            run.wait_until_ready()
        for pair, run in runs.items():
            found = figures[pair] = run.time()
            print(f"{' '.join(pair)}: {found.get('error') or describe(found)}", flush=True)
    return figures


def compare(names: list[str], extra: list[str], output: Path) -> None:
    """In two rounds, since five copies of a large model do not fit on one card."""
    figures = time_together([(name, variant) for name in names for variant in COMPILED], extra, output)
    for name in names:
        figures |= time_together([(name, variant) for variant in VARIANTS if variant not in COMPILED], extra, output)
        (output / f"{name}.json").write_text(json.dumps({v: figures[name, v] for v in VARIANTS}) + "\n")


def describe(found: dict) -> str:
    memory = f"{found['peak_allocated'] / 1e9:.2f} GB allocated, {found['peak_reserved'] / 1e9:.2f} reserved"
    return f"{found['step_ms']:.2f} ms a step, {memory}, {found['startup_s']:.1f} s start-up {' '.join(found['notes'])}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help=f"of {', '.join(WORKLOADS)} (default: all)")
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--only", choices=("tune", "compare", "inference", "report"), help="one part, on kept results")
    parser.add_argument("--at-once", type=int, default=1, help="workloads that start together, if memory allows")
    parser.add_argument("--small", action="store_true", help="try the benchmark itself on a CPU")
    parser.add_argument("--output", type=Path, default=HERE / "results")
    options = parser.parse_args()
    options.output.mkdir(exist_ok=True)
    names, extra = options.names or list(WORKLOADS), ["--small"] if options.small else []
    for name in names if options.only in (None, "tune") else ():
        study = tune(WORKLOADS[name], options.trials, [*WORKLOADS[name].arguments, *extra])
        (options.output / f"{name}.tuning.json").write_text(json.dumps(study, indent=1) + "\n")
    for first in range(0, len(names), options.at_once) if options.only in (None, "compare") else ():
        compare(names[first : first + options.at_once], extra, options.output)
    if options.only in (None, "inference"):
        subprocess.run([sys.executable, HERE / "inference.py", options.output / "inference.json", *extra], check=True)
    if options.only in (None, "report"):
        subprocess.run([sys.executable, HERE / "report.py", options.output], check=True)


if __name__ == "__main__":
    main()
