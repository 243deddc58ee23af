"""The files of a bundle of timed rows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from hopmill.bundle import IDS_NAME
from hopmill.columns import Column
from hopmill.errors import InputError
from pipeline.engine.arrays import StoredArray
from pipeline.engine.bundle_files import Blocks, BundleArray, BundleTable
from pipeline.engine.phases import BundleFile
from pipeline.stages import stored_rows
from pipeline.stages.ingested import Ingested
from pipeline.stages.stored_rows import TimedRows
from pipeline.stages.timed_hops.columns import type_masks
from pipeline.stages.timed_hops.lanes import Lane
from pipeline.stages.timed_hops.sweep import Sweep

# A mask that has decayed below this is 0, and so are its columns. Near float32's limit the ratio
# of the two would be noise.
LEAST_MASK = 1e-30
ID_COPIES, OFFSET_BYTES = 2, 8


@dataclass(frozen=True)
class SweptFiles:
    sweep: Sweep
    columns: Sequence[Column]
    lanes: Sequence[Lane]
    degree: Lane

    def arrays(self) -> dict[str, BundleArray]:
        hops = self.lanes[0].shape.hops
        masks = set(type_masks(self.sweep.graph.ingested))
        marks = [place for place, column in enumerate(self.columns) if column.name in masks]
        of_marks = [lane for lane in self.lanes if {*marks} & {*lane.places}]
        arrays = {
            f"hop_{hop}.npy": self._array(
                "float32", (len(self.columns),), self.lanes, partial(self._hop, hop)
            )
            for hop in range(hops + 1)
        }
        mass = partial(self._mass, of_marks, marks)
        degrees = partial(self.sweep.read, self.degree, hop=1)
        return arrays | {
            "hop_mass.npy": self._array("float32", (hops + 1,), of_marks, mass),
            "degree.npy": self._array("int64", (), [self.degree], degrees),
        }

    @property
    def work_bytes(self) -> int:
        """A step's rows of a hop, those of one lane, and what checks them."""
        return self.sweep.most_rows * (10 * len(self.columns) + 16 * self.lanes[0].shape.hops + 32)

    def _array(
        self,
        dtype: str,
        row_shape: tuple[int, ...],
        lanes: Sequence[Lane],
        rows: Callable[[int], NDArray[Any]],
    ) -> BundleArray:
        blocks = Blocks.of([step.stop - step.start for step in self.sweep.steps])
        reads = [self.sweep.rows(lane) for lane in lanes]
        return BundleArray.of(dtype, row_shape, blocks, lambda step: [rows(step)], reads)

    def _hop(self, hop: int, step: int) -> NDArray[np.float32]:
        _, start, stop, *_ = self.sweep.steps[step]
        rows = np.empty((stop - start, len(self.columns)), np.float32)
        for lane in self.lanes:
            rows[:, lane.places] = self.sweep.read(lane, step, hop)
        if not (np.isfinite(rows.min()) and np.isfinite(rows.max())):
            name = self.columns[int(np.isfinite(rows).all(axis=0).argmin())].name
            raise InputError(
                f"Hop {hop} of the feature {name!r} is too large for float32. Lower "
                "neighbor2seq.hops, or scale the weights or that column down."
            )
        for place, mask in enumerate(self.columns) if hop else ():
            if mask.history and mask.history.statistic == "mask":
                its = [at for at, each in enumerate(self.columns) if mask.name == each.mask]
                faint = np.flatnonzero(rows[:, place] < LEAST_MASK)
                rows[faint[:, None], [place, *its]] = 0
        return rows

    def _mass(self, lanes: Sequence[Lane], marks: Sequence[int], step: int) -> NDArray[Any]:
        """A node is of one type, so the hops of ones are the sum of those of the types' masks."""

        def total(hop: int) -> Any:
            parts = (
                self.sweep.read(lane, step, hop)[:, np.isin(lane.places, marks)] for lane in lanes
            )
            return sum(part.sum(axis=1, dtype=np.float64) for part in parts)

        return np.column_stack([total(hop) for hop in range(lanes[0].shape.hops + 1)])


def row_files(stored: Ingested, rows: TimedRows) -> dict[str, BundleFile]:
    def copy(name: str) -> BundleArray:
        array = stored.build.array(name)
        layout = array.layout
        sizes = [len(range(*layout.bounds(block))) for block in range(layout.blocks)]
        produce = partial(_read_block, array)
        return BundleArray.of(layout.dtype, layout.row_shape, Blocks.of(sizes), produce, [array])

    write = partial(_write_ids, stored, rows)
    return {
        "node_index.npy": replace(copy(stored_rows.NODES), dtype="int64"),
        "labels.npy": copy(stored_rows.LABELS),
        "split.npy": copy(stored_rows.SPLIT),
        IDS_NAME: BundleTable(dtype=stored.id_type or "int64", shape=(rows.count,), write=write),
    }


def id_bytes(stored: Ingested, rows: TimedRows) -> int:
    """The memory of writing the ids."""
    return ID_COPIES * (rows.id_bytes + OFFSET_BYTES * stored.shape.predicted_nodes)


def _read_block(array: StoredArray, block: int) -> Iterator[NDArray[Any]]:
    yield array.read(block)


def _write_ids(stored: Ingested, rows: TimedRows, file: BinaryIO) -> None:
    """Where the nodes have only their numbers, those are the ids."""
    import pyarrow as pa  # A run that has nothing to write does not pay for Arrow.
    import pyarrow.parquet

    from pipeline.stages.ingest.stored_text import IDS, StoredText

    ids, clock = None, rows.clock
    if stored.id_type:
        text = StoredText.of(stored.build, IDS)
        ids = pa.concat_arrays([text.read(block).cast(pa.large_string()) for block in text.blocks])
    zone = (clock.zone or "UTC") if clock.is_zoned else None
    kind = pa.timestamp("us", zone) if clock.is_dated else pa.float64()
    schema = pa.schema([("id", stored.id_type or "int64"), ("time", kind)])
    blocks = (
        stored.build.array(name).read_blocks() for name in (stored_rows.NODES, stored_rows.TIMES)
    )
    with pyarrow.parquet.ParquetWriter(file, schema, use_dictionary=False) as writer:
        for nodes, times in zip(*blocks, strict=True):
            its = pa.array(nodes) if ids is None else ids.take(nodes)
            stamps = pa.array(times.astype(np.int64) if clock.is_dated else times, kind)
            writer.write_table(pa.table([its.cast(schema.types[0]), stamps], schema=schema))
