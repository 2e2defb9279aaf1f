"""Trains a small GPT and a CNN until they level off: three seeds, as written and at each level's fastest settings."""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from side_by_side import autohalf
from workloads import HERE, copy_scripts

SEEDS = (1, 2, 3)
SMALL_GPT = "--layers 2 --width 256 --context 128 --batch-size 32 --vocab-size 2051 --steps 2000 --lr 2e-3"
FASTEST = "--graphs --whole-step --overlap --kernels autohalf"
MODELS = {
    "GPT": (f"gpt2.py {SMALL_GPT}", f"{FASTEST} --compile blocks"),
    "CNN": ("digits_cnn.py", f"{FASTEST} --compile whole --channels-last --cudnn-benchmark"),
}
LEVELS = {"original": "", "O0": "--tf32", "O1": "--dtype bf16", "O2": "--dtype bf16", "O3": "--dtype bf16"}


def train(folder: Path, command: list[str], seed: int) -> dict:
    environment = os.environ | {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    arguments = [sys.executable, *command, "--seed", str(seed)]
    ran = subprocess.run(arguments, cwd=folder, env=environment, capture_output=True, text=True)
    if ran.returncode:
        return {"error": ran.stderr.splitlines()[-12:]}
    *training, validation = ran.stdout.splitlines()
    return {
        **{name: float(value) for name, value in re.findall(r"(loss|accuracy) (\S+)", validation)},
        "training_losses": [float(re.findall(r"loss (\S+)", line)[0]) for line in training],
        "notes": [line for line in ran.stderr.splitlines() if line.startswith("autohalf:")],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--at-once", type=int, default=15, help="runs that share the card")
    parser.add_argument("--output", type=Path, default=HERE / "results" / "same_result.json")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(options.at_once) as pool:
        runs = {}
        # By seed first, so that later seeds find the compiled code in the cache.
        for seed, (model, (command, settings)), (level, precision) in (
            (seed, model, level) for seed in SEEDS for model in MODELS.items() for level in LEVELS.items()
        ):
            if not (folder := Path(scratch, model, level)).exists():
                copy_scripts(folder)
                if precision:
                    autohalf(
                        folder, "convert", command.split()[0], "--level", level, *f"{precision} {settings}".split()
                    )
            runs[model, level, seed] = pool.submit(train, folder, command.split(), seed)
        figures = {m: {level: [runs[m, level, seed].result() for seed in SEEDS] for level in LEVELS} for m in MODELS}
    options.output.write_text(json.dumps(figures) + "\n")
    for model, levels in figures.items():
        for level, found in levels.items():
            print(model, level, [{k: v for k, v in run.items() if k != "training_losses"} for run in found])


if __name__ == "__main__":
    main()
