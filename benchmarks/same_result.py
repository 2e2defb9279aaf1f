"""Trains a small GPT, a CNN and a BERT on padded batches: as written, and at each level with its fastest settings."""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from side_by_side import autohalf
from workloads import HERE, copy_scripts

# One process runs all seeds, since starting it takes longer than a training.
EACH_SEED = """import runpy, sys
count, *command = sys.argv[1:]
for seed in range(1, int(count) + 1):
    sys.argv = [*command, "--seed", str(seed)]
    runpy.run_path(command[0], run_name="__main__")
if "autohalf" in sys.modules:
    print(*command[:1], sys.modules["autohalf"].report()["events"], file=sys.stderr)
"""
SMALL_GPT = "--layers 2 --width 256 --context 128 --batch-size 32 --vocab-size 2051 --steps 2000 --lr 2e-3"
FASTEST = "--graphs --whole-step --overlap --kernels autohalf"
MODELS = {  # command, settings and seeds. The CNN's loss varies by 1.5% from seed to seed
    "GPT": (f"gpt2.py {SMALL_GPT}", f"{FASTEST} --compile blocks", 3),
    "CNN": ("digits_cnn.py", f"{FASTEST} --compile whole --channels-last --cudnn-benchmark", 10),
    "BERT": ("masked_lines.py", f"{FASTEST} --compile blocks --unpad", 5),
}
LEVELS = {"original": "", "O0": "--tf32", "O1": "--dtype bf16", "O2": "--dtype bf16", "O3": "--dtype bf16"}


def train(model: str, level: str) -> list[dict]:
    command, settings, seeds = MODELS[model]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    with tempfile.TemporaryDirectory() as scratch:
        folder = copy_scripts(Path(scratch))
        if LEVELS[level]:
            autohalf(folder, "convert", command.split()[0], "--level", level, *f"{LEVELS[level]} {settings}".split())
        arguments = [sys.executable, "-c", EACH_SEED, str(seeds), *command.split()]
        output = subprocess.check_output(arguments, cwd=folder, env=environment, text=True)
    return [
        {name: float(value) for name, value in re.findall(r"(loss|accuracy) (\S+)", validation)}
        | {"training_losses": list(map(float, re.findall(r"loss (\S+)", training)))}
        for training, validation in re.findall(r"(?s)(.*?)^validation([^\n]*)", output, re.MULTILINE)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"of {', '.join(MODELS)} (default: all)")
    parser.add_argument("--levels", nargs="+", choices=LEVELS, default=list(LEVELS))
    parser.add_argument("--output", type=Path, default=HERE / "results" / "same_result.json")
    options = parser.parse_args()
    figures = json.loads(options.output.read_text()) if options.output.exists() else {}
    with ThreadPoolExecutor(len(MODELS) * len(LEVELS)) as pool:
        runs = {(m, level): pool.submit(train, m, level) for m in options.models or MODELS for level in options.levels}
        for run in as_completed(runs.values()):  # saved as they come, since a run may be cut short
            model, level = next(key for key, own in runs.items() if own is run)
            figures.setdefault(model, {})[level] = run.result()
            print(model, level, [found["loss"] for found in run.result()], flush=True)
            options.output.write_text(json.dumps(figures) + "\n")


if __name__ == "__main__":
    main()
