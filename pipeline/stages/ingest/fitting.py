"""Fits each column's fill, limits and curve to the training nodes, or takes them from --like.

Fitting takes one pass over the columns, which keeps their totals and a sample of their rows. A hash
of its id decides whether a node is in the sample, so the order of the rows has no say. No label is
read, and no node outside training, unless there is no training node at all.
"""

from functools import partial

import numpy as np
from numpy.typing import NDArray

from hopmill.bundle import Split
from hopmill.columns import ENCODE, Column
from hopmill.errors import InputError
from pipeline.engine.arrays import ArrayLayout, ChunkRecord, StoredArray
from pipeline.engine.budget import Memory
from pipeline.engine.builds import Receipt
from pipeline.engine.phases import Phase, Phases, units
from pipeline.stages.ingest.blocks import block_units, in_pieces, read_block
from pipeline.stages.ingest.encoding import choose_encoding
from pipeline.stages.ingest.hashed import FOR_SAMPLE, draws
from pipeline.stages.ingest.storing import Storing

SUMMARIES = "summaries"
# A column's summary of one block is these four numbers, and then its sampled values.
TOTAL, COUNT, LOW, HIGH, SAMPLE = range(5)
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
    columns = len(storing.feature_names)
    points = _curve_points(columns) if storing.settings.encode else 0
    return columns * (RECORD_BYTES_PER_COLUMN + points * RECORD_BYTES_PER_POINT)


def _curve_points(columns: int) -> int:
    return min(max(CURVE_POINTS // columns, LEAST_CURVE_POINTS), MOST_CURVE_POINTS)


class ColumnFitter:
    def __init__(self, storing: Storing) -> None:
        self._storing, self._settings, like = storing, storing.settings, storing.like
        self._layout, self._count = storing.geometry.features, len(storing.given_names)
        self._fits_curves = self._settings.encode and not (like and like.settings[ENCODE])
        self.scratch: list[StoredArray] = []
        self.kept: list[StoredArray] = []  # Each table's values, if the pass keeps them.

    def phases(self, memory: Memory) -> Phases[list[Column]]:
        like, names = self._storing.like, self._storing.given_names
        columns = like.columns if like else [Column(name=name) for name in names]
        lacks_means = any(column.mean is None for column in columns)
        fits_means = self._settings.missing_features == "mean" and lacks_means
        if columns and (self._fits_curves or fits_means):
            columns = yield from self._pass(columns, memory)
        return list(map(self._as_set, columns))

    def _pass(self, known: list[Column], memory: Memory) -> Phases[list[Column]]:
        layout, (first_table, _) = self._layout, self._storing.tables[0]
        # About how many numbers the summaries hold of each column.
        rows = min(self._sample_rows, layout.rows) + SAMPLE * layout.blocks
        size = max(GROUP_VALUES // rows, 1)
        groups = [known[first : first + size] for first in range(0, self._count, size)]

        summaries = self._new_scratch(rows * self._count)
        summarise = partial(self._summarise, summaries, size)
        work = block_units(SUMMARIES, first_table.stream, layout, summarise)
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
            guess={"columns": []},
            core_seconds=self._count * CORE_SECONDS_PER_COLUMN,
        )
        fitted = (self._storing.build.found(each.units[0])["columns"] for each in work)
        return [Column(**fields) for group in fitted for fields in group]

    @property
    def _sample_rows(self) -> int:
        rows = min(max(SAMPLE_VALUES // self._count, LEAST_SAMPLE_ROWS), MOST_SAMPLE_ROWS)
        return rows if self._fits_curves else 0

    def _as_set(self, column: Column) -> Column:
        """The settings go over what --like brings."""
        missing = self._settings.missing_features
        fill = {"error": None, "mean": column.mean}.get(str(missing), missing)
        plain = {} if self._settings.encode else {"limits": None, "curve": None}
        return column.model_copy(update={"fill": fill, **plain})

    def _new_scratch(self, summary_values: int) -> StoredArray:
        """Returns the summaries."""
        storing, build, layout = self._storing, self._storing.build, self._layout
        for index, (table, _) in enumerate(storing.tables if storing.keeps_values else ()):
            changes = {"dtype": "float64", "columns": table.columns, "lane_columns": None}
            self.kept.append(build.new_scratch(f"given-{index}", layout.model_copy(update=changes)))
        most_values = self._count * (SAMPLE + layout.block_rows)
        ragged = ArrayLayout.ragged("float64", layout.blocks, most_values)
        summaries = build.new_scratch(SUMMARIES, ragged, summary_values)
        self.scratch = [summaries, *self.kept]
        return summaries

    def _rows(self, block: int) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """Which of a block's rows are fitted to, and which of those are sampled."""
        storing, (start, stop) = self._storing, self._layout.bounds(block)
        training = storing.build.found("split")["train"]
        # A graph that is only to be predicted may have no training node.
        is_fitted = (storing.arrays["split"].read(0)[start:stop] == Split.TRAIN) | (not training)
        share = self._sample_rows / (training or self._layout.rows)
        if 0 < share < 1:
            is_drawn = draws(storing.graph, start, stop, 0, FOR_SAMPLE)[:, 0] < share
            return is_fitted, is_fitted & is_drawn
        return is_fitted, is_fitted & bool(share)

    def _summarise(self, summaries: StoredArray, group_size: int, block: int) -> Receipt:
        """Writes a segment for each group of columns."""
        is_fitted, is_sampled = self._rows(block)
        summary = np.zeros((self._count, SAMPLE + np.count_nonzero(is_sampled)))
        summary[:, LOW], summary[:, HIGH] = np.inf, -np.inf
        chunks: dict[str, ChunkRecord] = {}
        for index, (table, places) in enumerate(self._storing.tables):
            values = read_block(self._storing.graph, table, self._layout, block)
            if self.kept:
                chunks |= self.kept[index].write(block, values)
            sampled = SAMPLE
            for first, piece in in_pieces(values, 0):
                rows = slice(first, first + len(piece))
                fitted = self._known(piece[is_fitted[rows]])
                _add_totals(summary, places, fitted)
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
        return Receipt(found={"columns": fields})

    def _fit_column(
        self, column: Column, totals: NDArray[np.float64], sample: NDArray[np.float64]
    ) -> Column:
        """Adds what `column` lacks. `totals` has each block's, (4, blocks)."""
        if not (count := totals[COUNT].sum()):
            if self._settings.missing_features == "mean" and column.mean is None:
                raise InputError(
                    f"The feature {column.name!r} has no value for any training node, and so no "
                    "mean. Give ingest.missing_features a number, or leave it out."
                )
            return column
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


def _add_totals(
    summary: NDArray[np.float64], places: NDArray[np.int64], values: NDArray[np.float64]
) -> None:
    with np.errstate(over="ignore", invalid="ignore"):
        summary[places, TOTAL] += np.nansum(values, axis=0)
    summary[places, COUNT] += (~np.isnan(values)).sum(axis=0)
    lows, highs = np.fmin.reduce(values, initial=np.inf), np.fmax.reduce(values, initial=-np.inf)
    summary[places, LOW] = np.minimum(summary[places, LOW], lows)
    summary[places, HIGH] = np.maximum(summary[places, HIGH], highs)
