"""Fits each column's fill, limits and curve to the training nodes, or takes them from --like.

Fitting takes one pass over the columns, which keeps their totals and a sample of their rows. A hash
of its id decides whether a node is in the sample, so the order of the rows has no say. No label is
read, and no node outside the training graph, unless there is no training node at all.
"""

from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from hopmill.columns import ENCODE, MISSING_WORD, Column
from hopmill.errors import InputError
from pipeline.engine.arrays import ArrayLayout, ChunkRecord, StoredArray
from pipeline.engine.budget import Memory
from pipeline.engine.builds import Receipt
from pipeline.engine.phases import Phase, Phases, units
from pipeline.stages.ingest.blocks import block_units, in_pieces, read_rows
from pipeline.stages.ingest.encoding import choose_encoding
from pipeline.stages.ingest.hashed import in_sample
from pipeline.stages.ingest.parts import Draft, rows_among, stream_at
from pipeline.stages.ingest.storing import Storing

SUMMARIES = "summaries"
# A column's summary of one block is these five numbers, and then its sampled values. GAPS adds up
# a random number for each row that lacks a value, so it is equal for columns that lack the same.
TOTAL, COUNT, LOW, HIGH, GAPS, SAMPLE = range(6)
# The wider the table, the fewer rows are sampled and the fewer points a curve has.
SAMPLE_VALUES, LEAST_SAMPLE_ROWS, MOST_SAMPLE_ROWS = 1 << 26, 1 << 12, 1 << 16
CURVE_POINTS, LEAST_CURVE_POINTS, MOST_CURVE_POINTS = 1 << 17, 8, 32
LEAST_FITTED_VALUES = 20  # Fewer cannot tell a wild value from a usual one.
GROUP_VALUES = 1 << 20  # Of the sample, in the columns that one unit fits.
# What is fitted is held several times over: as objects, in the receipts and in the build's record.
RECORD_BYTES_PER_COLUMN, RECORD_BYTES_PER_POINT = 3500, 250
CORE_SECONDS_PER_VALUE, CORE_SECONDS_PER_COLUMN = 3e-8, 3e-4


def record_bytes(storing: Storing) -> int:
    """The memory that what is fitted takes."""
    columns = storing.geometry.shape.features
    points = _curve_points(columns) if storing.settings.encode else 0
    return columns * (RECORD_BYTES_PER_COLUMN + points * RECORD_BYTES_PER_POINT)


def _curve_points(columns: int) -> int:
    return min(max(CURVE_POINTS // columns, LEAST_CURVE_POINTS), MOST_CURVE_POINTS)


class ColumnFitter:
    def __init__(self, storing: Storing) -> None:
        self._storing, self._settings, like = storing, storing.settings, storing.like
        self._layout, self.parts = storing.geometry.features, storing.numbers
        self._count = sum(len(part.names) for part in self.parts)
        self._fits_curves = self._settings.encode and not (like and like.settings[ENCODE])
        self._fills_means = self._settings.missing_features in ("mean", "flag")
        self.scratch: list[StoredArray] = []
        self._kept: list[Draft] = []  # Each table's values, if the pass keeps them.

    def phases(self, memory: Memory) -> Phases[list[Column]]:
        """The columns of numbers, and then their flags."""
        storing, gaps = self._storing, list[float]()
        columns = [storing.new_column(name, p.nodes) for p in self.parts for name in p.names]
        fits_means = self._fills_means and any(column.mean is None for column in columns)
        if columns and (self._fits_curves or fits_means):
            columns, gaps = yield from self._pass(columns, memory)
        flags = [column for column in storing.columns_of_run.values() if column.flag_of]
        if storing.like is None and self._settings.missing_features == "flag":
            flags = _flags(columns, gaps)
        return [*map(self._as_set, columns), *flags]

    def _pass(
        self, known: list[Column], memory: Memory
    ) -> Phases[tuple[list[Column], list[float]]]:
        """Also gives each column's GAPS."""
        layout, given = self._layout, self._storing.numbers
        # About how many numbers the summaries hold of each column.
        sampled = (min(self._sample_rows, len(nodes)) for nodes in {part.nodes for part in given})
        rows = sum(sampled) + SAMPLE * layout.blocks
        size = max(GROUP_VALUES // rows, 1)
        groups = [known[first : first + size] for first in range(0, self._count, size)]

        summaries = self._new_scratch(rows * self._count)
        summarise = partial(self._summarise, summaries, size)
        work = block_units(SUMMARIES, partial(stream_at, given), layout, summarise)
        seconds = self._count * layout.rows * CORE_SECONDS_PER_VALUE
        yield Phase("sampling the columns", work, memory, writes=self.scratch, core_seconds=seconds)

        work = units("fit", range(len(groups)), partial(self._fit, summaries, groups))
        # A group's summaries, in pieces and joined, and a few copies of one column's.
        work_bytes = 16 * min(GROUP_VALUES, rows * self._count) + 64 * rows
        yield Phase(
            "fitting the columns",
            work,
            Memory(memory.shared_bytes, work_bytes),
            reads=[summaries],
            guess={"columns": [], "gaps": []},
            core_seconds=self._count * CORE_SECONDS_PER_COLUMN,
        )
        found = [self._storing.build.found(each.units[0]) for each in work]
        fitted = [Column(**fields) for group in found for fields in group["columns"]]
        return fitted or known, [gaps for group in found for gaps in group["gaps"]]

    @property
    def _sample_rows(self) -> int:
        rows = min(max(SAMPLE_VALUES // self._count, LEAST_SAMPLE_ROWS), MOST_SAMPLE_ROWS)
        return rows if self._fits_curves else 0

    def _as_set(self, column: Column) -> Column:
        """The settings go over what --like brings."""
        missing = self._settings.missing_features
        fill = {"error": None, "mean": column.mean, "flag": column.mean}.get(str(missing), missing)
        plain = {} if self._settings.encode else {"limits": None, "curve": None}
        return column.model_copy(update={"fill": fill, **plain})

    def _new_scratch(self, summary_values: int) -> StoredArray:
        """Returns the summaries."""
        storing, build, layout = self._storing, self._storing.build, self._layout
        for index, part in enumerate(storing.numbers if storing.keeps_values else ()):
            self._kept.append(
                storing.draft(f"given-{index}", part.nodes, len(part.names), "float64")
            )
            self._kept[-1].origin = part.table
        if self._kept:
            self.parts = [replace(p, table=k) for p, k in zip(self.parts, self._kept, strict=True)]
        most_values = self._count * (SAMPLE + layout.block_rows)
        ragged = ArrayLayout.ragged("float64", layout.blocks, most_values)
        summaries = build.new_scratch(SUMMARIES, ragged, summary_values)
        self.scratch = [summaries, *(each.array for each in self._kept)]
        return summaries

    def _rows(self, block: int) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """Which of a block's rows are fitted to, and which of those are sampled."""
        storing, (start, stop) = self._storing, self._layout.bounds(block)
        is_fitted, is_drawn = storing.fitted_nodes(start, stop), np.zeros(stop - start, bool)
        for nodes in {part.nodes for part in storing.numbers if part.nodes}:
            training = 0 if nodes.start else storing.build.found("split")["train"]
            first, last = (nodes.start + row for row in rows_among(nodes, start, stop))
            if first < last:
                drawn = in_sample(
                    storing.graph, first, last, self._sample_rows / (training or len(nodes))
                )
                is_drawn[first - start : last - start] = drawn
        return is_fitted, is_fitted & is_drawn

    def _summarise(self, summaries: StoredArray, group_size: int, block: int) -> Receipt:
        """Writes a segment for each group of columns."""
        (is_fitted, is_sampled), (start, stop) = self._rows(block), self._layout.bounds(block)
        summary = np.full((self._count, SAMPLE + np.count_nonzero(is_sampled)), np.nan)
        summary[:, :SAMPLE] = 0, 0, np.inf, -np.inf, 0
        chunks, places = dict[str, ChunkRecord](), slice(0, 0)
        for index, part in enumerate(self._storing.numbers):
            places = slice(places.stop, places.stop + len(part.names))
            first, last = rows_among(part.nodes, start, stop)
            if first == last:
                continue
            values = read_rows(self._storing.graph, part.table, first, last, len(part.nodes))
            if self._kept:
                chunks |= self._kept[index].write(block, values)
            sampled = SAMPLE
            for row, piece in in_pieces(values, part.nodes.start + first - start):
                rows = slice(row, row + len(piece))
                fitted = self._known(piece[is_fitted[rows]])
                _add_totals(summary, places, fitted, seed=[index, start + row])
                sample = fitted[is_sampled[rows][is_fitted[rows]]]
                summary[places, sampled : sampled + len(sample)] = sample.T
                sampled += len(sample)
        offsets = [*range(0, summary.size, group_size * summary.shape[1]), summary.size]
        chunks |= summaries.write(block, summary.ravel(), offsets=offsets)
        return Receipt(chunks=chunks)

    def _known(self, given: NDArray[np.generic]) -> NDArray[np.float64]:
        """NaN where there is no value. A number that fills a cell is a value like any other."""
        values, missing = given.astype(np.float64), self._settings.missing_features
        values[~np.isfinite(values)] = missing if isinstance(missing, float) else np.nan
        return values

    def _fit(self, summaries: StoredArray, groups: list[list[Column]], index: int) -> Receipt:
        group = groups[index]
        blocks = [
            summaries.read(block, segment=index).reshape(len(group), -1)
            for block in range(self._layout.blocks)
        ]
        totals = np.stack([block[:, :SAMPLE] for block in blocks], axis=2)
        samples = np.hstack([block[:, SAMPLE:] for block in blocks])
        samples.sort(axis=1)
        columns = (
            self._fit_column(column, its_totals, sample[~np.isnan(sample)])
            for column, its_totals, sample in zip(group, totals, samples, strict=True)
        )
        fields = [column.model_dump(mode="json", exclude_defaults=True) for column in columns]
        return Receipt(found={"columns": fields, "gaps": totals[:, GAPS].sum(axis=1)})

    def _fit_column(
        self, column: Column, totals: NDArray[np.float64], sample: NDArray[np.float64]
    ) -> Column:
        """Adds what `column` lacks. `totals` has each block's, (5, blocks)."""
        if not (count := totals[COUNT].sum()):
            if self._settings.missing_features == "mean" and column.mean is None:
                raise InputError(
                    f"The feature {column.name!r} has no value for any training node, and so no "
                    "mean. Give ingest.missing_features a number, or leave it out."
                )
            # Nothing can be learned of it, so any value that another node has is clipped away.
            is_unknown = self._fills_means and column.mean is None
            return column.model_copy(
                update={"mean": 0.0, "limits": (0.0, 0.0)} if is_unknown else {}
            )
        with np.errstate(over="ignore", invalid="ignore"):
            mean = float(totals[TOTAL].sum() / count)
        low, high = float(totals[LOW].min()), float(totals[HIGH].max())
        fitted: dict[str, object] = {}
        if len(sample) >= LEAST_FITTED_VALUES:  # There is no sample unless curves are fitted.
            limits, curve = choose_encoding(sample, _curve_points(self._count))
            fitted = {"limits": limits, "curve": curve}
            is_ranked = curve is not None and curve.kind == "ranked"
            if is_ranked or low < limits[0] or high > limits[1] or not np.isfinite(mean):
                mean = float(sample[len(sample) // 2])  # The mean would be that of the outliers.
        if column.mean is None and not isinstance(self._settings.missing_features, float):
            # A flag may be 1 or blank. Its mean would make it a constant.
            is_flag = self._fits_curves and low == high == 1
            fitted["mean"] = 0.0 if is_flag else min(max(mean, low), high)
        return column.model_copy(update=fitted)


def _flags(columns: list[Column], gaps: list[float]) -> list[Column]:
    """Columns that the same nodes lack, as those of a vector are, share the first one's flag."""
    firsts: dict[float, Column] = {}
    for column, its_gaps in zip(columns, gaps, strict=False):
        firsts.setdefault(its_gaps, column)
    return [
        Column(name=f"{column.name}={MISSING_WORD}", flag_of=column.name, mask=column.mask)
        for its_gaps, column in firsts.items()
        if its_gaps
    ]


def _add_totals(
    summary: NDArray[np.float64], places: slice, values: NDArray[np.float64], seed: list[int]
) -> None:
    if (is_missing := np.isnan(values)).any():
        # Whole numbers, which add up exactly.
        marks = np.random.default_rng(seed).integers(1, 1 << 20, len(values)).astype(np.float64)
        summary[places, GAPS] += np.einsum("r,rc->c", marks, is_missing)
    with np.errstate(over="ignore", invalid="ignore"):
        summary[places, TOTAL] += np.nansum(values, axis=0)
    summary[places, COUNT] += (~is_missing).sum(axis=0)
    lows, highs = np.fmin.reduce(values, initial=np.inf), np.fmax.reduce(values, initial=-np.inf)
    summary[places, LOW] = np.minimum(summary[places, LOW], lows)
    summary[places, HIGH] = np.maximum(summary[places, HIGH], highs)
