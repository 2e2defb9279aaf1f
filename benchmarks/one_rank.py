"""What `--ddp` adds to the steps of bert_mrpc and gpt2 when one rank exchanges its gradients with itself over NCCL."""

import argparse
import contextlib
import itertools
import json
import os
import statistics
import tempfile
from pathlib import Path
from unittest import mock

from side_by_side import Run, autohalf
from workloads import HERE, WORKLOADS, copy_scripts

ONE_RANK = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0", "WORLD_SIZE": "1", "RANK": "0", "LOCAL_RANK": "0"}
TUNED = "--level O3 --dtype bf16 --graphs --whole-step --overlap --compile blocks"
RECIPES = {
    "default": ("bert_mrpc", "--no-graphs --no-adapt"),
    "bert_mrpc at O3": ("bert_mrpc", TUNED),
    "gpt2 at O3": ("gpt2", TUNED),
}
VARIANTS = ("plain", "one rank")


def start(folder: Path, recipe: str, variant: str, arguments: list[str]) -> Run:
    is_rank = variant == "one rank"
    workload, flags = WORKLOADS[RECIPES[recipe][0]], RECIPES[recipe][1].split()
    autohalf(copy_scripts(folder), "convert", workload.script, *flags)
    if is_rank:  # by hand, since `--ddp` declines gpt2, which has no DataLoader. One rank has no batch to divide
        script = folder / workload.script
        script.write_text(script.read_text().replace("autohalf.configure(", "autohalf.configure(ddp=True, "))
    with mock.patch.dict(os.environ, ONE_RANK if is_rank else {}):
        return Run(workload, folder, arguments, compiles=True, short=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3, help="of each; they start together and are timed in turn")
    parser.add_argument("--small", action="store_true", help="try the benchmark itself on a CPU")
    parser.add_argument("--output", type=Path, default=HERE / "results" / "one_rank.json")
    options = parser.parse_args()
    results: dict = {recipe: {variant: [] for variant in VARIANTS} for recipe in RECIPES}
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        runs = {}
        for key in itertools.product(RECIPES, range(options.runs), VARIANTS):
            runs[key] = start(Path(scratch, str(len(runs))), key[0], key[2], ["--small"] * options.small)
            stack.callback(runs[key].stop)
        for run in runs.values():
            run.wait_until_ready()
        for (recipe, _, variant), run in runs.items():
            if "error" in (found := run.time()):
                raise SystemExit("\n".join(found["error"]))
            results[recipe][variant].append(round(found["step_ms"], 3))
    for recipe, times in results.items():
        print(recipe, times, f"{statistics.median(times['one rank']) / statistics.median(times['plain']) - 1:+.1%}")
    options.output.write_text(json.dumps(results) + "\n")


if __name__ == "__main__":
    main()
