"""Tunes samples, then runs each original and its tuned version on their own and compares what they print."""

import argparse
import json
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SAMPLES = Path(__file__).resolve().parents[1] / "samples"
# These shorten the runs that are made on their own. Models and batches stay at their full size.
SHORT_RUNS = {
    "bert_mrpc": ["--epochs", "2"],
    "bert_squad": ["--epochs", "1", "--examples", "720"],
    "gpt2": ["--steps", "80"],
    "translation": ["--epochs", "1"],
    "resnet": ["--epochs", "1", "--pictures", "12800"],
}


def run_alone(folder: str, arguments: list[str]) -> dict:
    """The samples read their loss at every step, so their own clocks are synchronised with the GPU."""
    printed = subprocess.run(
        [sys.executable, *arguments], cwd=folder, stdout=subprocess.PIPE, text=True, check=True
    ).stdout
    rows = re.findall(r"loss ([\d.]+).* ([\d.]+) ms/step", printed)
    after_warm_up = [float(ms) for _, ms in rows[len(rows) // 2 :]]
    return {"step_ms": statistics.mean(after_warm_up), "losses": [float(loss) for loss, _ in rows]}


def benchmark(name: str, trials: int, extra: list[str]) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(SAMPLES, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".*", "__pycache__"))
        script = [f"{name}.py", *SHORT_RUNS[name]]
        original = run_alone(folder, [*script, *extra])
        started = time.perf_counter()
        command = ["-m", "autohalf", "tune", script[0], "--trials", str(trials), "--write", "--json", "--", *extra]
        tuning = json.loads(
            subprocess.run([sys.executable, *command], cwd=folder, stdout=subprocess.PIPE, check=True).stdout
        )
        seconds = time.perf_counter() - started
        tuned = run_alone(folder, [*script, *tuning["best"]["args"]])
    del tuning["notes"]
    return {"original": original, "tuned": tuned, "tuning_seconds": round(seconds), "tuning": tuning}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("samples", nargs="*", metavar="SAMPLE", help=f"of {', '.join(SHORT_RUNS)} (default: all)")
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--small", action="store_true", help="try the benchmark itself on a CPU")
    parser.add_argument("--output", type=Path, default=Path(__file__).with_name("results"))
    options = parser.parse_args()
    options.output.mkdir(exist_ok=True)
    for name in options.samples or SHORT_RUNS:
        result = benchmark(name, options.trials, ["--small"] if options.small else [])
        (options.output / f"{name}.json").write_text(json.dumps(result, indent=1) + "\n")
        before, after = result["original"], result["tuned"]
        print(
            f"{name}: {before['step_ms']:.1f} -> {after['step_ms']:.1f} ms a step, "
            f"{before['step_ms'] / after['step_ms']:.2f}x (tune said {result['tuning']['speedup']:.2f}x); "
            f"last loss {before['losses'][-1]} -> {after['losses'][-1]}",
            flush=True,
        )


if __name__ == "__main__":
    main()
