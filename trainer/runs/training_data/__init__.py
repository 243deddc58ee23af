"""What a run remembers of the data that it learned from, and how another bundle compares with it.

A run keeps this in its own folder, since its bundle may be replaced by the next export's.
"""

from contextlib import suppress
from typing import NamedTuple, Self

import pyarrow as pa

from hopmill.bundle import IDS_NAME, Bundle
from hopmill.errors import InputError
from trainer.data.tables import read_table, write_table
from trainer.runs.folder import Run
from trainer.runs.training_data import drift, seen

# Bundles that agree in these files have the same nodes, labels and split, row for row.
ROW_FILES = ("node_index.npy", IDS_NAME, "labels.npy", "split.npy")


class Comparison(NamedTuple):
    """A bundle, beside the one that a model was trained on. None means that it is not known."""

    uses: seen.Uses | None
    moved: list[drift.Moved] | None
    notes: list[str]  # For the user.


class TrainingData(NamedTuple):
    """Each table is a Parquet file of its name."""

    nodes: pa.Table
    sample: pa.Table
    columns: pa.Table
    degrees: pa.Table

    @classmethod
    def of(cls, bundle: Bundle, scored_nodes: int | None) -> Self:
        return cls(*seen.summarise(bundle, scored_nodes), *drift.summarise(bundle))

    def save(self, run: Run) -> None:
        for name, table in self._asdict().items():
            write_table(run.training_data_path(name), table)

    @classmethod
    def recall(cls, run: Run) -> Self | None:
        """From the run's folder or, if its record is missing or damaged, from its bundle."""
        with suppress(InputError):
            return cls(*(read_table(run.training_data_path(name)) for name in cls._fields))
        with suppress(InputError):
            return cls.of(run.open_bundle(None), run.record().settings["scored_nodes"])
        return None

    def compare(self, bundle: Bundle) -> Comparison:
        uses, swapped, notes = seen.find_in(bundle, self.nodes, self.sample)
        # A swap explains whatever else has moved in its two columns.
        moves = *drift.moves_in(bundle, self.columns, self.degrees), *swapped
        if moved := list({move.column: move for move in moves}.values()):
            notes.append(drift.describe_moves(bundle.path, moved))
        return Comparison(uses, moved, notes)


def compare_with_training(run: Run, bundle: Bundle) -> Comparison:
    record, offered = run.record(), bundle.manifest.checksums
    uses = seen.uses_in_training(bundle, record.settings["scored_nodes"])
    if record.is_held_by(offered):
        return Comparison(uses, [], [])
    if data := TrainingData.recall(run):
        return data.compare(bundle)
    has_same_rows = all(record.bundle_checksums.get(n) == offered.get(n) for n in ROW_FILES)
    unknown = "whether the inputs are like those of training"
    if not has_same_rows:
        unknown += ", or which of these nodes it was trained on: `test` may include some"
    note = (
        f"Warning: {run.path} has no intact record of its training data, and its own bundle is "
        f"gone or rebuilt. So Hopmill cannot tell {unknown}. A new `trainer fit` keeps that record."
    )
    return Comparison(uses if has_same_rows else None, None, [note])


def is_split_anew(run: Run, bundle: Bundle) -> bool:
    """Whether the checksums, which every run has, show the run's nodes with another split."""
    then, now = run.record().bundle_checksums, bundle.manifest.checksums
    name = next(name for name in (IDS_NAME, "hop_0.npy", "features.npy") if name in then)
    return then[name] == now.get(name) and then["split.npy"] != now["split.npy"]
