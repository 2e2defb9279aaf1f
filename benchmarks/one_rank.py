"""What `convert --ddp` adds to bert_mrpc's step when one rank exchanges its gradients with itself."""

import argparse
import json
import os
import tempfile
from pathlib import Path
from unittest import mock

from side_by_side import Run, autohalf
from workloads import HERE, WORKLOADS, copy_scripts

ONE_RANK = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0", "WORLD_SIZE": "1", "RANK": "0", "LOCAL_RANK": "0"}


def step_ms(folder: Path, arguments: list[str], variables: dict[str, str]) -> float:
    with mock.patch.dict(os.environ, variables):
        run = Run(WORKLOADS["bert_mrpc"], folder, arguments, compiles=False, short=False)
    run.wait_until_ready()
    return run.time()["step_ms"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="try the benchmark itself on a CPU")
    parser.add_argument("--output", type=Path, default=HERE / "results" / "one_rank.json")
    options = parser.parse_args()
    results = {}
    for name, flags in {"default": [], "graphs": ["--level", "O2", "--graphs"]}.items():
        for variant, variables in {"plain": {}, "one rank": ONE_RANK}.items():
            with tempfile.TemporaryDirectory() as scratch:
                autohalf(folder := copy_scripts(Path(scratch)), "convert", "bert_mrpc.py", "--ddp", *flags)
                results[f"{name}, {variant}"] = step_ms(folder, ["--small"] * options.small, variables)
        print(f"{name}: {results[f'{name}, one rank'] / results[f'{name}, plain'] - 1:+.1%}")
    options.output.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
