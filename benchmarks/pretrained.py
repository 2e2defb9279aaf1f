"""Fine-tunes pretrained models as written and converted at each level, and compares their losses step by step.

Pretrained weights have outliers that random ones lack. The yardstick is the original with each weight off by up to
2^-9 of itself, which is about what rounding it to bf16 does.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from observed_run import observe
from side_by_side import autohalf
from workloads import HERE, copy_scripts

# The batches are as small as it takes for one core of a CPU. ResNet and Whisper have no dropout.
MODELS = {
    "bert": "finetune_bert.py --dropout 0 --batch-size 2 --length 16",
    "gpt2": "finetune_gpt2.py --dropout 0 --batch-size 1 --length 24",
    "flan-t5": "finetune_t5.py --dropout 0 --batch-size 2 --length 12",
    "resnet18": "finetune_resnet.py --batch-size 8 --size 64",
    "whisper": "finetune_whisper.py --batch-size 1 --seconds 2",
}
CONVERSIONS = {
    f"{level}-{dtype}": ("--level", level, "--dtype", dtype)
    for dtype in ("bf16", "fp16")
    for level in ("O1", "O2", "O3")
}
RUNS = ("original", "perturbed", *CONVERSIONS)
PERTURBATION = 2.0**-9
# glibc would hand each large tensor back to the system, and a step on a CPU would be mostly page faults.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}

Run = dict[str, Any]


def fine_tune(model: str, name: str, steps: int) -> Run:
    command = [*MODELS[model].split(), "--steps", str(steps)]
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(1) as process:
        folder = copy_scripts(Path(scratch))
        if name in CONVERSIONS:
            autohalf(folder, "convert", command[0], *CONVERSIONS[name])
        return process.submit(observe, folder, command, PERTURBATION * (name == "perturbed")).result()


def compared(run: Run, original: Run | None) -> list[str]:
    """The mean loss, and the mean and largest gap to the original at one step, as shares of that one's mean loss."""
    if run["error"]:
        return [f"failed after {len(run['losses'])} steps: {run['error'].splitlines()[0]}", "", ""]
    mean = f"{statistics.fmean(run['losses']):.4f}"
    is_comparable = original and all(run[key] == original[key] for key in ("command", "device", "torch", "error"))
    if not is_comparable or run is original:
        return [mean, "", ""]
    scale = statistics.fmean(original["losses"])
    gaps = [abs(ours - theirs) / scale for ours, theirs in zip(run["losses"], original["losses"], strict=True)]
    return [mean, f"{statistics.fmean(gaps):.2%}", f"{max(gaps):.2%}"]


def table(figures: dict[str, dict[str, Run]]) -> str:
    heads = ["Model", "Run", "Mean loss", "Mean gap", "Largest gap", "Products in 16 bits", "Skipped steps", "Audit"]
    rows, notes = [heads, ["---"] * len(heads)], []
    for model, runs in figures.items():
        for name in (name for name in RUNS if name in runs):
            run, report = runs[name], runs[name]["report"]
            findings = str(len(report["audit"])) if "audit" in report else ""
            counts = [f"{run['share_in_16_bits']:.0%}", str(report["skipped_steps"]), findings]
            rows.append([model, name, *compared(run, runs.get("original")), *counts])
            notes += [f"- {model}, {name}: {note}" for note in report["notes"]]
    return "\n".join([*(f"| {' | '.join(row)} |" for row in rows), "", *notes]).rstrip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"of {', '.join(MODELS)} (default: all)")
    parser.add_argument("--runs", nargs="*", choices=RUNS, default=RUNS, help="default: all; none prints the table")
    parser.add_argument("--steps", type=int, default=24)
    parser.add_argument("--output", type=Path, default=HERE / "results" / "pretrained.json")
    options = parser.parse_args()
    if unknown := [model for model in options.models if model not in MODELS]:
        parser.error(f"no model is called {unknown[0]}")
    os.environ.update(KEEP_FREED_MEMORY | {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "TRANSFORMERS_VERBOSITY": "error"})
    multiprocessing.set_start_method("forkserver")
    needs_transformers = options.models != ["resnet18"]
    multiprocessing.set_forkserver_preload(["torch._dynamo", *["transformers.modeling_utils"] * needs_transformers])

    def stored() -> dict[str, dict[str, Run]]:
        return json.loads(options.output.read_text()) if options.output.exists() else {}

    for model in options.models or MODELS:
        for name in options.runs:
            run = fine_tune(model, name, options.steps)
            print(f"{model} {name}: {run['cpu_seconds']} s", file=sys.stderr)
            (figures := stored()).setdefault(model, {})[name] = run  # read anew: another model may be running
            options.output.write_text(json.dumps(figures) + "\n")
    print(table(stored()))


if __name__ == "__main__":
    main()
