"""Small SVG charts."""

import math
from collections.abc import Iterator, Sequence
from html import escape
from typing import NamedTuple

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 560, 320, 62, 18, 14, 46


class Series(NamedTuple):
    title: str  # shown under the pointer
    kind: str  # its CSS class
    points: Sequence[tuple[float, float]]
    label: str = ""  # beside a single point


class _Axis:
    def __init__(self, values: Sequence[float], start: float, end: float) -> None:
        low, high = min(values), max(values)
        rough = ((high - low) or abs(high) or 1) / 5
        unit = 10 ** math.floor(math.log10(rough))
        self._step = next(factor * unit for factor in (1, 2, 5, 10) if factor * unit >= rough)
        self._first = math.floor(low / self._step)
        self._last = max(math.ceil(high / self._step), self._first + 1)
        self._start, self._end = start, end

    def __call__(self, value: float) -> float:
        share = (value / self._step - self._first) / (self._last - self._first)
        return round(self._start + share * (self._end - self._start), 1)

    def ticks(self) -> Iterator[tuple[float, str]]:
        return ((self(n * self._step), f"{n * self._step:.6g}") for n in range(self._first, self._last + 1))


def chart(series: list[Series], x_name: str, y_name: str, *, frame: Sequence[tuple[float, float]] = ()) -> str:
    """Later series lie on top. The axes hold the `frame`, or else every point."""
    held = frame or [point for one in series for point in one.points]
    if not held:
        return "<p>Nothing was recorded.</p>"
    x, y = _Axis([p[0] for p in held], LEFT, WIDTH - RIGHT), _Axis([p[1] for p in held], HEIGHT - BOTTOM, TOP)
    parts = [f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{escape(f"{y_name} by {x_name}")}">']
    for at, text in y.ticks():
        parts.append(f'<path class="grid" d="M{LEFT} {at}H{WIDTH - RIGHT}"/>')
        parts.append(f'<text x="{LEFT - 8}" y="{at + 4}" text-anchor="end">{text}</text>')
    parts += [f'<text x="{at}" y="{HEIGHT - BOTTOM + 18}" text-anchor="middle">{text}</text>' for at, text in x.ticks()]
    parts.append(f'<text x="{(LEFT + WIDTH) / 2}" y="{HEIGHT - 6}" text-anchor="middle">{escape(x_name)}</text>')
    parts.append(
        f'<text transform="translate(13 {HEIGHT / 2}) rotate(-90)" text-anchor="middle">{escape(y_name)}</text>'
    )
    for one in series:
        places = [(x(a), min(HEIGHT - BOTTOM, max(TOP, y(b)))) for a, b in one.points]
        title = f"<title>{escape(one.title)}</title>"
        if len(places) == 1:
            left, top = places[0]
            parts.append(f'<circle class="{one.kind}" cx="{left}" cy="{top}" r="5">{title}</circle>')
            parts.append(f'<text x="{left + 7}" y="{top - 5}">{escape(one.label)}</text>')
        elif places:
            line = " ".join(f"{left},{top}" for left, top in places)
            parts.append(f'<polyline class="{one.kind}" points="{line}">{title}</polyline>')
    return "".join([*parts, "</svg>"])
