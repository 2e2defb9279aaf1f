"""A study as one HTML page, with no script and nothing to fetch."""

import html
import shlex

from ...convert.output.terminal import printable
from ..storage.record import Record
from .charts import Series, chart
from .display import HEADINGS, fast_paths_heading, figures, speedup_of
from .fast_paths import sentences, verdict_of

_STYLE = """
:root { color-scheme: light dark; --ink: #1c2128; --faint: #67717d; --line: #d8dde3; --paper: #fff;
  --original: #1c2128; --best: #0a66c2; --ok: #9aa5b1; --rejected: #cf4a1f; --added: #dcf7e3; --removed: #fde4e1 }
@media (prefers-color-scheme: dark) { :root { --ink: #e4e8ed; --faint: #9aa5b1; --line: #363d46; --paper: #14181d;
  --original: #e4e8ed; --best: #58a9ff; --ok: #67717d; --rejected: #ff8a5c; --added: #12351f; --removed: #44201d } }
body { font: 15px/1.5 system-ui, sans-serif; color: var(--ink); background: var(--paper); max-width: 1180px;
  margin: 2em auto; padding: 0 1em; overflow-wrap: anywhere }
h1 { margin-bottom: 0 } h2 { font-size: 1.15em; margin: 1.6em 0 .4em } .faint { color: var(--faint) }
.charts { display: grid; gap: 0 2em; grid-template-columns: repeat(auto-fit, minmax(min(100%, 420px), 1fr)) }
svg { width: 100%; max-width: 640px } svg text { font-size: 12px; fill: var(--faint) } .grid { stroke: var(--line) }
polyline { fill: none; stroke: currentColor; stroke-width: 1.2 } circle { fill: currentColor }
polyline.original { stroke-width: 2; stroke-dasharray: 5 4 } polyline.best { stroke-width: 2.5 }
.original { color: var(--original) } .best { color: var(--best) } .ok { color: var(--ok) }
.rejected { color: var(--rejected) }
.wide { overflow-x: auto } table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .3em .7em; border-bottom: 1px solid var(--line); text-align: right; white-space: nowrap;
  vertical-align: top } .text { text-align: left; white-space: normal; min-width: 14em } tr.best { font-weight: 600 }
td ul { margin: .2em 0; padding-left: 1.2em }
pre { font-size: 13px; border: 1px solid var(--line); padding: .6em 0; overflow-x: auto }
pre span { display: block; padding: 0 .8em; min-width: max-content; min-height: 1.5em }
.added { background: var(--added) } .removed { background: var(--removed) }
"""
_LEGEND = {"original": "original", "best": "best", "ok": "accepted", "rejected": "rejected"}


def _text(value: object) -> str:
    return html.escape(printable(str(value)))


def page(record: Record) -> str:
    ratio = f"{record['speedup']:.2f}x as fast" if record["diff"] and record["speedup"] else "no faster recipe"
    title = _text(f"{record['script']}: {ratio}")
    words = record["command"] or record["args"]
    facts = [shlex.join(words), record["device"], f"torch {record['torch']}", record["finished"]]
    legend = " ".join(f'<span class="{kind}">&#9679;</span> {name}' for kind, name in _LEGEND.items())
    charts = {"Losses against the original": _losses(record), "Speed against memory": _speeds(record)}
    if verified := record["verified"]:
        curves = [Series(kind, kind, _curve(verified[kind])) for kind in ("best", "original")]
        charts["The longer comparison"] = chart(curves, "step", "loss")
    gains = [
        f"{row['factor']:.2f}x from {row['setting']}: {row['value']} instead of {row['instead_of']}"
        for row in record["contributions"]
    ]
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{title}</title><style>{_STYLE}</style></head><body>
<h1>{title}</h1><p class="faint">{_text(" · ".join(filter(None, facts)))}</p>
{_list(record["findings"])}
<div class="charts">{"".join(f"<section><h2>{name}</h2>{svg}</section>" for name, svg in charts.items())}</div>
<p class="faint">{legend}</p>
{_fast_paths(record)}
<h2>Trials</h2><div class="wide">{_table(record)}</div>
{f"<h2>What each setting contributed</h2>{_list(gains)}" if gains else ""}
<h2>Diff</h2>{_diff(record["diff"])}
</body></html>
"""


def _list(items: list[str]) -> str:
    return f"<ul>{''.join(f'<li>{_text(item)}</li>' for item in items)}</ul>"


def _fast_paths(record: Record) -> str:
    rows = "".join(
        f'<tr><th class="text">{_text(row["name"])}</th><td class="text">{_text(verdict_of(row))}'
        f"{_list(sentences(row)) if row['reasons'] else ''}</td></tr>"
        for row in record["fast_paths"]
    )
    return f'<h2>{fast_paths_heading(record)}</h2><div class="wide"><table>{rows}</table></div>' if rows else ""


def _kind(record: Record, number: int) -> str:
    if number in (record["reference"], record["best"]):
        return "original" if number == record["reference"] else "best"
    return "ok" if record["trials"][number]["status"] in ("ok", "pruned") else "rejected"


def _layered(record: Record) -> list[tuple[int, str, Record]]:
    rows = [(number, _kind(record, number), trial) for number, trial in enumerate(record["trials"])]
    return sorted(rows, key=lambda row: -list(_LEGEND).index(row[1]))


def _curve(losses: list[float | None]) -> list[tuple[float, float]]:
    return [(step, loss) for step, loss in enumerate(losses, 1) if loss is not None]


def _losses(record: Record) -> str:
    curves = [Series(printable(f"{n}: {t['summary']}"), kind, _curve(t["losses"])) for n, kind, t in _layered(record)]
    # A loss that explodes would flatten the others.
    sound = [loss for curve in curves if curve.kind != "rejected" for _, loss in curve.points]
    reach = (max(sound) - min(sound)) / 2 if sound else 0.0
    frame = [p for curve in curves for p in curve.points if sound and min(sound) - reach <= p[1] <= max(sound) + reach]
    return chart(curves, "step", "loss", frame=frame)


def _speeds(record: Record) -> str:
    reference = record["trials"][record["reference"]]
    points = [
        Series(printable(f"{number}: {trial['summary']}"), kind, [(trial["peak_memory"] / 1e9, ratio)], str(number))
        for number, kind, trial in _layered(record)
        if trial["peak_memory"] and (ratio := speedup_of(trial, reference))
    ]
    return chart(points, "peak memory (GB)", "speed-up")


def _table(record: Record) -> str:
    def row(cells: list[str], tag: str, kind: str = "") -> str:
        classes = [' class="text"' if heading in ("recipe", "verdict") else "" for heading in HEADINGS]
        return f"<tr{kind}>{''.join(f'<{tag}{c}>{_text(v)}</{tag}>' for c, v in zip(classes, cells, strict=True))}</tr>"

    rows, reference = [row(list(HEADINGS), "th")], record["trials"][record["reference"]]
    for number, trial in enumerate(record["trials"]):
        verdict = ": ".join(filter(None, [trial["status"], trial["reason"]])) + ", best" * (number == record["best"])
        kind = f' class="{name}"' if (name := _kind(record, number)) != "ok" else ""
        rows.append(row([str(number), trial["summary"], *figures(trial, reference), verdict], "td", kind))
    return f"<table>{''.join(rows)}</table>"


def _diff(diff: str) -> str:
    def line(text: str) -> str:
        is_heading = text.startswith(("+++ ", "--- ", "@@"))
        kind = "faint" if is_heading else {"+": "added", "-": "removed"}.get(text[:1], "")
        return f'<span class="{kind}">{_text(text.removesuffix(chr(13)))}</span>'

    return (
        f"<pre>{''.join(map(line, diff.removesuffix(chr(10)).split(chr(10))))}</pre>" if diff else "<p>No change.</p>"
    )
