"""How long a tune takes from cold caches, and whether its verdict holds."""

import argparse
import json
import tempfile
import time
from pathlib import Path

from side_by_side import autohalf, start
from workloads import HERE, WORKLOADS, copy_scripts


def tune(name: str, options: list[str], extra: list[str]) -> dict:
    workload = WORKLOADS[name]
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        study = autohalf(
            copy_scripts(Path(folder)), "tune", workload.script, *options, "--", *workload.arguments, *extra
        )
    return study | {"seconds": time.perf_counter() - started}


def speedup_on_its_own(name: str, study: dict, extra: list[str]) -> float:
    workload = WORKLOADS[name]
    with tempfile.TemporaryDirectory() as folder:
        runs = [start(workload, v, Path(folder, v), [*workload.arguments, *extra], study) for v in ("fp32", "tune")]
        for run in runs:
            run.wait_until_ready()
        before, after = (run.time()["step_ms"] for run in runs)
    return before / after


def summary(study: dict) -> dict:
    def brief(trial: dict) -> dict:
        return {name: trial[name] for name in ("summary", "status", "step_ms", "peak_memory")}

    figures = {name: study[name] for name in ("seconds", "speedup", "speedup_range", "device")}
    return figures | {"best": brief(study["best"]), "trials": list(map(brief, study["trials"]))}


def main() -> None:
    parts = ("first", "second", "accumulation", "memory")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(parts)} (default: all)")
    parser.add_argument("--trials", default="20")
    parser.add_argument("--small", action="store_true", help="try the benchmark itself on a CPU")
    parser.add_argument("--output", type=Path, default=HERE / "results" / "tuner.json")
    options = parser.parse_args()
    results = json.loads(options.output.read_text()) if options.output.exists() else {}
    extra = ["--small"] if options.small else []
    for part in options.parts or parts:
        name = "bert_mrpc" if part in ("first", "second") else "bert_squad"
        study = tune(name, ["--trials", options.trials, *["--max-memory", "16GB"] * (part == "memory")], extra)
        results[part] = summary(study)
        if part == "first":
            results[part]["speedup_on_its_own"] = speedup_on_its_own(name, study, extra)
        print(part, results[part] | {"trials": len(study["trials"])}, flush=True)
        options.output.write_text(json.dumps(results, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
