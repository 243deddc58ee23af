"""Lays learning curves out in an SVG's coordinates."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

WIDTH, HEIGHT = 480, 260
LEFT, RIGHT, TOP, BOTTOM = 46, 464, 10, 220
TICKS = 5


class Series(NamedTuple):
    kind: str
    seed: int
    values: Sequence[float]  # From epoch 1.
    kept_epoch: int


class Line(NamedTuple):
    series: Series
    points: str
    kept: tuple[float, float]


@dataclass(frozen=True)
class Chart:
    lines: list[Line]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    size = WIDTH, HEIGHT
    frame = LEFT, RIGHT, BOTTOM


def line_chart(every: Sequence[Series]) -> Chart:
    values = [value for series in every for value in series.values]
    x_ticks = round_ticks(0, max(len(series.values) for series in every), least_step=1)
    y_ticks = round_ticks(min(values), max(values))

    def place(epoch: float, value: float) -> tuple[float, float]:
        across, up = epoch / x_ticks[-1], (value - y_ticks[0]) / (y_ticks[-1] - y_ticks[0])
        return round(LEFT + across * (RIGHT - LEFT), 1), round(BOTTOM - up * (BOTTOM - TOP), 1)

    lines = []
    for series in every:
        points = [place(epoch, value) for epoch, value in enumerate(series.values, start=1)]
        text = " ".join(f"{x},{y}" for x, y in points)
        lines.append(Line(series, text, points[series.kept_epoch - 1]))
    return Chart(
        lines,
        [(place(tick, 0)[0], f"{tick:g}") for tick in x_ticks],
        [(place(0, tick)[1], f"{tick:g}") for tick in y_ticks],
    )


def round_ticks(low: float, high: float, least_step: float = 1e-3) -> list[float]:
    """At least two, which span the range in steps of 1, 2 or 5 times a power of ten."""
    rough = max((high - low) / TICKS, least_step)
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough)
    first = math.floor(low / step)
    return [index * step for index in range(first, max(math.ceil(high / step), first + 1) + 1)]
