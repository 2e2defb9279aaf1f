"""Live progress and the table of trials, on standard error."""

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from ..output import printable
from .study import Study
from .trials import Trial

_STYLES = {"ok": "green", "pruned": "dim"}
LONGEST_REASON = 200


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
            self.bar.console.print(Text(printable(f"{label}: {timing}")) + _verdict(result), soft_wrap=True)


def _verdict(trial: Trial) -> Text:
    reason = f" ({printable(' '.join(trial.reason.split()))[:LONGEST_REASON]})" if trial.reason else ""
    return Text(trial.status, _STYLES.get(trial.status, "red")) + Text(reason if trial.status != "pruned" else "")


def trial_table(study: Study) -> Table:
    table = Table(box=None, pad_edge=False)
    for heading in ("#", "recipe", "ms/step", "speed-up", "samples/s", "peak GB", "start s", "verdict"):
        is_text = heading in ("recipe", "verdict")
        table.add_column(heading, justify="left" if is_text else "right", overflow="fold", no_wrap=not is_text)
    for number, trial in enumerate(study.trials):
        memory, rate = trial.measurement.peak_memory, trial.samples_per_second
        table.add_row(
            str(number),
            Text(printable(trial.candidate.summary())),
            f"{trial.step_ms:.2f}" if trial.step_ms else "",
            f"{study.original.step_ms / trial.step_ms:.2f}x" if trial.step_ms and study.original.step_ms else "",
            f"{rate:,.0f}" if rate else "",
            f"{memory / 1e9:.2f}" if memory else "",
            f"{trial.startup_s:.1f}" if trial.step_ms else "",
            _verdict(trial) + Text(", best" if trial is study.best else ""),
            style="bold" if trial is study.best else None,
        )
    return table
