"""What `--ddp` adds to the steps of bert_mrpc and gpt2 when one rank exchanges its gradients with itself over NCCL."""

import argparse
import concurrent.futures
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

Key = tuple[str, int, str]  # the recipe, the number of the run, and the variant


def convert(folder: Path, key: Key) -> None:
    name, flags = RECIPES[key[0]]
    autohalf(copy_scripts(folder), "convert", WORKLOADS[name].script, *flags.split())
    if key[2] == "one rank":  # by hand: `--ddp` declines gpt2, which has no DataLoader. One rank divides no batch
        script = folder / WORKLOADS[name].script
        script.write_text(script.read_text().replace("autohalf.configure(", "autohalf.configure(ddp=True, "))


def start(folder: Path, key: Key, arguments: list[str]) -> Run:
    with mock.patch.dict(os.environ, ONE_RANK if key[2] == "one rank" else {}):
        return Run(WORKLOADS[RECIPES[key[0]][0]], folder, arguments, compiles=True, short=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only-o3", action="store_true", help="leave the default recipe out")
    parser.add_argument("--runs", type=int, default=3, help="of each; they start together and are timed in turn")
    parser.add_argument("--small", action="store_true", help="try the benchmark itself on a CPU")
    parser.add_argument("--output", type=Path, default=HERE / "results" / "one_rank.json")
    options = parser.parse_args()
    recipes = [recipe for recipe in RECIPES if "O3" in recipe or not options.only_o3]
    results: dict = {recipe: {variant: [] for variant in VARIANTS} for recipe in recipes}
    keys = list(itertools.product(recipes, range(options.runs), VARIANTS))
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        folders, runs = [Path(scratch, str(number)) for number in range(len(keys))], {}
        with concurrent.futures.ThreadPoolExecutor() as pool:
            list(pool.map(convert, folders, keys))
        for folder, key in zip(folders, keys, strict=True):
            runs[key] = start(folder, key, ["--small"] * options.small)
            stack.callback(runs[key].stop)
        for run in runs.values():
            run.wait_until_ready()
        for (recipe, _, variant), run in runs.items():
            if "error" in (found := run.time()):
                raise SystemExit("\n".join(found["error"]))
            print(recipe, variant, f"{found['step_ms']:.3f} ms", *found["notes"], flush=True)
            results[recipe][variant].append(round(found["step_ms"], 3))
    for recipe, times in results.items():
        print(recipe, times, f"{statistics.median(times['one rank']) / statistics.median(times['plain']) - 1:+.1%}")
    options.output.write_text(json.dumps(results) + "\n")


if __name__ == "__main__":
    main()
