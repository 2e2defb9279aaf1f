"""Small SVG charts."""

import math
from collections.abc import Iterator, Sequence
from html import escape
from typing import NamedTuple

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 560, 320, 62, 30, 14, 46
CHARACTER, LINE, RADIUS = 8, 16, 5  # the room that text takes, generously, and a point's size

Box = tuple[float, float, float, float]  # left, top, right, bottom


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
    y = _Axis([p[1] for p in held], HEIGHT - BOTTOM, TOP)
    edge = max(LEFT, 32 + CHARACTER * max(len(text) for _, text in y.ticks()))
    x = _Axis([p[0] for p in held], edge, WIDTH - RIGHT)
    parts = [f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{escape(f"{y_name} by {x_name}")}">']
    for at, text in y.ticks():
        parts.append(f'<path class="grid" d="M{edge} {at}H{WIDTH - RIGHT}"/>')
        parts.append(f'<text x="{edge - 8}" y="{at + 4}" text-anchor="end">{text}</text>')
    ticks = list(x.ticks())
    every = math.ceil(CHARACTER * (1 + max(len(text) for _, text in ticks)) / (ticks[1][0] - ticks[0][0]))
    for at, text in ticks[::every]:
        parts.append(f'<text x="{at}" y="{HEIGHT - BOTTOM + 20}" text-anchor="middle">{text}</text>')
    parts.append(f'<text x="{(LEFT + WIDTH) / 2}" y="{HEIGHT - 6}" text-anchor="middle">{escape(x_name)}</text>')
    parts.append(
        f'<text transform="translate(13 {HEIGHT / 2}) rotate(-90)" text-anchor="middle">{escape(y_name)}</text>'
    )
    dots = []
    for one in series:
        places = [(x(a), min(HEIGHT - BOTTOM, max(TOP, y(b)))) for a, b in one.points]
        title = f"<title>{escape(one.title)}</title>"
        if len(places) == 1:
            left, top = places[0]
            parts.append(f'<circle class="{one.kind}" cx="{left}" cy="{top}" r="{RADIUS}">{title}</circle>')
            dots.append((left, top, one.label))
        elif places:
            line = " ".join(f"{left},{top}" for left, top in places)
            parts.append(f'<polyline class="{one.kind}" points="{line}">{title}</polyline>')
    return "".join([*parts, *_labels(dots, (edge, 0, WIDTH, HEIGHT - BOTTOM)), "</svg>"])


def _labels(dots: list[tuple[float, float, str]], area: Box) -> Iterator[str]:
    """Each at a corner of its point where it covers nothing, the topmost point's first. Without one it is left out."""
    taken: list[Box] = [(x - RADIUS, y - RADIUS, x + RADIUS, y + RADIUS) for x, y, _ in dots]
    for x, y, label in (dot for dot in reversed(dots) if dot[2]):
        width = CHARACTER * len(label)
        corners = [(left, top) for left in (x + RADIUS, x - RADIUS - width) for top in (y - LINE, y)]
        boxes = [(left, top, left + width, top + LINE) for left, top in corners]
        free = [box for box in boxes if _is_inside(box, area) and not any(_overlap(box, other) for other in taken)]
        if free:
            taken.append(free[0])
            yield f'<text x="{free[0][0]:.1f}" y="{free[0][3] - 4:.1f}">{escape(label)}</text>'


def _overlap(one: Box, other: Box) -> bool:
    return min(one[2], other[2]) - max(one[0], other[0]) > 0.01 < min(one[3], other[3]) - max(one[1], other[1])


def _is_inside(box: Box, area: Box) -> bool:
    return area[0] <= box[0] and area[1] <= box[1] and box[2] <= area[2] and box[3] <= area[3]
