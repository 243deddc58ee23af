"""What a run remembers of the data that it learned from, and how another bundle compares with it.

A run keeps this in its own folder, since its bundle may be replaced by the next export's.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from hopmill.bundle import IDS_NAME, Bundle
from hopmill.errors import InputError
from hopmill.progress import say
from trainer.runs import Run, checksums_of
from trainer.training_data.drift import Moved, Profile, describe_moves
from trainer.training_data.seen import SeenNodes, Uses, uses_in_own_bundle

FOLDER_NAME = "training-data"
# Bundles that agree in these files have the same nodes, labels and split, row for row.
ROW_FILES = ("node_index.npy", IDS_NAME, "labels.npy", "split.npy")


@dataclass(frozen=True)
class Comparison:
    """A bundle, beside the one that a model was trained on. None stands for "cannot be told"."""

    uses: Uses | None  # What training used each row's node for.
    moved: list[Moved] | None
    notes: list[str]  # For the user.

    def say_notes(self) -> None:
        for note in self.notes:
            say(note)


@dataclass(frozen=True)
class TrainingData:
    seen: SeenNodes
    profile: Profile

    @classmethod
    def of(cls, bundle: Bundle, scored_nodes: int | None) -> Self:
        return cls(SeenNodes.of(bundle, scored_nodes), Profile.of(bundle))

    def save(self, run: Run) -> None:
        self.seen.save(folder_of(run))
        self.profile.save(folder_of(run))

    def compare(self, bundle: Bundle) -> Comparison:
        uses, swapped, notes = self.seen.find_in(bundle)
        # A swap explains whatever else has moved in its two columns.
        by_column = {move.column: move for move in (*self.profile.moves_in(bundle), *swapped)}
        if moved := list(by_column.values()):
            notes.append(describe_moves(bundle.path, moved))
        return Comparison(uses, moved, notes)


def folder_of(run: Run) -> Path:
    return run.path / FOLDER_NAME


def compare_with_training(run: Run, bundle: Bundle) -> Comparison:
    record = run.record()
    own, offered = record.bundle_checksums, checksums_of(bundle)
    uses_if_own = uses_in_own_bundle(bundle, record.settings["scored_nodes"])
    if own.items() <= offered.items():
        return Comparison(uses_if_own, [], [])
    if data := _recall(run):
        return data.compare(bundle)
    has_same_rows = all(own.get(name) == offered.get(name) for name in ROW_FILES)
    unknown = "whether the inputs are like those of training"
    if not has_same_rows:
        unknown += ", or which of these nodes it was trained on: `test` may include some"
    note = (
        f"Warning: {run.path} has no intact record of its training data, and its own bundle is "
        f"gone or rebuilt. So Hopmill cannot tell {unknown}. A new `trainer fit` keeps that record."
    )
    return Comparison(uses_if_own if has_same_rows else None, None, [note])


def is_split_anew(run: Run, bundle: Bundle) -> bool:
    """Whether the checksums, which every run has, show the run's nodes with another split."""
    own, offered = run.record().bundle_checksums, checksums_of(bundle)
    name = next(name for name in (IDS_NAME, "hop_0.npy", "features.npy") if name in own)
    return own[name] == offered.get(name) and own["split.npy"] != offered["split.npy"]


def _recall(run: Run) -> TrainingData | None:
    """From the run's record. Older runs have none, but may still have their bundle."""
    try:
        return TrainingData(SeenNodes.load(folder_of(run)), Profile.load(folder_of(run)))
    except InputError:
        pass
    try:
        return TrainingData.of(run.open_bundle(None), run.record().settings["scored_nodes"])
    except InputError:
        return None
