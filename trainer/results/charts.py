"""Lines and bars, in the coordinates of the report's SVG."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

WIDTH, HEIGHT = 480, 260
LEFT, RIGHT, TOP, BOTTOM = 46, 464, 10, 220
TICKS = 5

Point = tuple[float, float]


class Line(NamedTuple):
    kind: str  # Its class in the style sheet.
    points: Sequence[Point]
    title: str = ""
    dots: Sequence[int] = ()  # The points that are marked.


def chart(lines: Sequence[Line], x_title: str, least_x_step: float = 1e-3) -> dict[str, Any]:
    """The axes span the points, and x starts at 0."""
    xs, ys = zip(*(point for line in lines for point in line.points), strict=True)
    x_ticks, y_ticks = round_ticks(0, max(xs), least_x_step), round_ticks(min(ys), max(ys))

    def place(x: float, y: float) -> Point:
        across, up = x / x_ticks[-1], (y - y_ticks[0]) / (y_ticks[-1] - y_ticks[0])
        return round(LEFT + across * (RIGHT - LEFT), 1), round(BOTTOM - up * (BOTTOM - TOP), 1)

    return {
        "size": (WIDTH, HEIGHT),
        "frame": (LEFT, RIGHT, BOTTOM),
        "x_title": x_title,
        "x_ticks": [(place(tick, 0)[0], f"{tick:g}") for tick in x_ticks],
        "y_ticks": [(place(0, tick)[1], f"{tick:g}") for tick in y_ticks],
        "lines": [line._replace(points=[place(*point) for point in line.points]) for line in lines],
    }


def round_ticks(low: float, high: float, least_step: float = 1e-3) -> list[float]:
    """At least two, which span the range in steps of 1, 2 or 5 times a power of ten."""
    rough = max((high - low) / TICKS, least_step)
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough)
    first = math.floor(low / step)
    return [index * step for index in range(first, max(math.ceil(high / step), first + 1) + 1)]
