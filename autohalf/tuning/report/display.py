"""Live progress and the table of trials, on standard error."""

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from ...convert.output.terminal import printable, say
from ..candidates.trials import Trial
from ..storage.record import Record
from .fast_paths import as_lines

_STYLES = {"ok": "green", "pruned": "dim"}
LONGEST_REASON = 300


def new_console() -> Console:
    console = Console(stderr=True, markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 160
    return console


class LiveProgress:
    def __init__(self, console: Console) -> None:
        columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
        self.bar = Progress(
            *columns, console=console, transient=True, refresh_per_second=4, disable=not console.is_terminal
        )
        self._task = self.bar.add_task("")

    def __call__(self, label: str, result: Trial | None) -> None:
        if result is None:
            self.bar.reset(self._task, description=printable(label))
        else:
            timing = f"{result.step_ms:.2f} ms a step, " if result.step_ms else ""
            self.bar.console.print(
                Text(printable(f"{label}: {timing}")) + _verdict(result.status, result.reason), soft_wrap=True
            )


def _verdict(status: str, reason: str) -> Text:
    shown = f" ({printable(' '.join(reason.split()))[:LONGEST_REASON]})" if reason and status != "pruned" else ""
    return Text(status, _STYLES.get(status, "red")) + Text(shown)


HEADINGS = ("#", "recipe", "ms/step", "speed-up", "samples/s", "peak GB", "start s", "verdict")


def speedup_of(trial: Record, reference: Record) -> float | None:
    return trial["step_ms"] and reference["step_ms"] and trial["batch_factor"] * reference["step_ms"] / trial["step_ms"]


def figures(trial: Record, reference: Record) -> list[str]:
    """The table's columns from "ms/step" to "start s"."""
    step_ms, memory, rate = trial["step_ms"], trial["peak_memory"], trial["samples_per_second"]
    return [
        f"{step_ms:.2f}" if step_ms else "",
        f"{ratio:.2f}x" if (ratio := speedup_of(trial, reference)) else "",
        f"{rate:,.0f}" if rate else "",
        f"{memory / 1e9:.2f}" if memory else "",
        f"{trial['startup_s']:.1f}" if step_ms else "",
    ]


def trial_table(trials: list[Record], reference: int, best: int | None) -> Table:
    table = Table(box=None, pad_edge=False)
    for heading in HEADINGS:
        is_text = heading in ("recipe", "verdict")
        table.add_column(heading, justify="left" if is_text else "right", overflow="fold", no_wrap=not is_text)
    for number, trial in enumerate(trials):
        verdict = _verdict(trial["status"], trial["reason"]) + Text(", best" if number == best else "")
        summary, cells = Text(printable(trial["summary"])), figures(trial, trials[reference])
        table.add_row(str(number), summary, *cells, verdict, style="bold" if number == best else None)
    return table


def fast_paths_heading(record: Record) -> str:
    best = record["trials"][record["best"]]
    return f"Fast paths of {'the winner' if best['recipe'] and not best.get('stock') else 'our fastest recipe'}"


def show(console: Console, record: Record) -> None:
    console.print("", trial_table(record["trials"], record["reference"], record["best"]), "")
    for finding in record["findings"]:
        say(finding)
    if record["verified"]:
        say(f"Its losses follow the original's over {len(record['verified']['best']):,} steps.")
    if shown := [row for row in record["fast_paths"] if row["state"] in ("active", "refused")]:
        say("\n".join([f"{fast_paths_heading(record)}:", *as_lines(shown)]))
    if record["contributions"]:
        say("What each setting contributed, from single runs of two trials that differ in nothing else:")
    for row in record["contributions"]:
        say(f"  {row['factor']:5.2f}x  {row['setting']}: {row['value']} instead of {row['instead_of']}")
