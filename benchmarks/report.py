"""Draws the chart and prints the tables of docs/benchmarks.md from kept results: `report.py FOLDER`."""

import json
import statistics
import sys
from pathlib import Path

from matplotlib.figure import Figure
from side_by_side import VARIANTS
from workloads import WORKLOADS

LABELS = ("fp32", "Documented recipe", "Expert recipe", "autohalf convert", "autohalf tune")
COLOURS = ("#c9c9c9", "#9a9a9a", "#555555", "#8fbbe8", "#1460b4")


def table(headings: list[str], rows: list[list[str]]) -> None:
    for row in (headings, ["---"] * len(headings), *rows):
        print(f"| {' | '.join(row)} |")
    print()


def by_variant(results: dict[str, dict], cell) -> None:
    rows = [
        [name, *("fails" if "error" in found[v] else cell(found[v], found) for v in VARIANTS)]
        for name, found in results.items()
    ]
    table(["Workload", *VARIANTS], rows)


def late_loss(run: dict, found: dict) -> str:
    """Over the last ten steps that all variants reached."""
    end = min(len(other["losses"]) for other in found.values() if "losses" in other)
    return f"{statistics.mean(run['losses'][end - 10 : end]):.3f}"


def draw(results: dict[str, dict], path: Path) -> None:
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    axes = figure.subplots()
    for place, (variant, label, colour) in enumerate(zip(VARIANTS[1:], LABELS[1:], COLOURS[1:], strict=True)):
        gains = [found["fp32"]["step_ms"] / found[variant].get("step_ms", float("inf")) for found in results.values()]
        bars = axes.bar([n + 0.21 * (place - 1.5) for n in range(len(gains))], gains, 0.2, label=label, color=colour)
        axes.bar_label(bars, [f"{gain:.1f}" if gain else "fails" for gain in gains], fontsize=8, padding=1)
    axes.axhline(1, color="black", linewidth=0.6)
    axes.set_xticks(range(len(results)), list(results))
    axes.set_ylabel("times as fast as fp32")
    axes.set_title(f"Training steps on {next(iter(results.values()))['fp32']['device']}", loc="left", fontsize=10)
    axes.legend(frameon=False, ncols=2, fontsize=9)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=130)


def same_result(figures: dict) -> None:
    def summary(runs: list[dict], name: str, digits: int) -> str:
        values = [run[name] for run in runs if name in run]
        error = statistics.stdev(values) / len(values) ** 0.5 if values else 0
        return f"{statistics.mean(values):.{digits}f} ± {error:.{digits}f}" if values else ""

    def mean_loss(runs: list[dict]) -> float:
        return statistics.mean(run["loss"] for run in runs)

    rows = [
        [
            model,
            level,
            summary(runs, "loss", 4),
            f"{mean_loss(runs) / mean_loss(levels['original']) - 1:+.2%}",
            summary(runs, "accuracy", 2),
        ]
        for model, levels in figures.items()
        for level, runs in levels.items()
    ]
    table(["Model", "Level", "Validation loss", "Against the original", "Accuracy, %"], rows)


def main() -> None:
    folder = Path(sys.argv[1])
    kept = {path.stem: json.loads(path.read_text()) for path in folder.glob("*.json")}
    results = {name: kept[name] for name in WORKLOADS if name in kept}
    draw(results, folder / "speed.png")
    by_variant(results, lambda run, found: f"{run['step_ms']:.1f} ({found['fp32']['step_ms'] / run['step_ms']:.1f}x)")
    by_variant(results, lambda run, _: f"{run['peak_allocated'] / 1e9:.1f} / {run['peak_reserved'] / 1e9:.1f}")
    by_variant(results, lambda run, _: f"{run['startup_s']:.0f}")
    by_variant(results, late_loss)
    if shares := kept.get("kernels", {}).get("shares"):
        peers = list(next(iter(shares.values())))
        table(["Kernel", *peers], [[k, *(f"{s[p]:.1%}" if p in s else "" for p in peers)] for k, s in shares.items()])
    if "same_result" in kept:
        same_result(kept["same_result"])


if __name__ == "__main__":
    main()
