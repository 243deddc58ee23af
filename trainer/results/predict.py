"""`trainer predict`: one line for each row of a bundle, streamed to a file."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch

from hopmill.bundle import Bundle, Split
from hopmill.progress import say
from trainer.data.ids import read_ids
from trainer.data.tables import as_lists
from trainer.devices import INFERENCE_ADVICE, explaining_memory
from trainer.results.prediction_files import check_output, write_predictions
from trainer.results.scoring import finite_outputs
from trainer.runs.checkpoint import Checkpoint
from trainer.runs.folder import Run
from trainer.runs.training_data import compare_with_training
from trainer.runs.training_data.seen import SPLIT_NAMES, Uses
from trainer.training.learner import Learner
from trainer.training.outputs import Outputs


def predict(
    run: Run, bundle: Bundle, device: torch.device, output: Path, with_embeddings: bool
) -> None:
    """Predict with the seed that validated best."""
    check_output(output)
    checkpoint = Checkpoint.best_of(run)
    if len(run.record().seeds) > 1:
        say(f"Using seed {checkpoint.seed}, the best on the validation split.")
    with explaining_memory(device, INFERENCE_ADVICE):
        learner = checkpoint.restore(run, bundle).to(device)
        task, threshold = learner.task, checkpoint.threshold
        uses, _, notes = compare_with_training(run, bundle)
        for note in (*notes, *task.prediction_notes(threshold), *_notes_on_seen_nodes(uses)):
            say(note)
        ids, splits, labels = read_ids(bundle), bundle.array("split"), bundle.array("labels")
        id_type = pa.string() if ids.type == pa.large_string() else ids.type

        def table(batch: Outputs) -> pa.Table:
            rows, unknown = batch.rows, pa.repeat("unknown", len(batch.rows))
            columns = {
                "id": ids.take(rows).cast(id_type),
                **task.prediction_columns(batch.values.cpu(), threshold),
                "split": SPLIT_NAMES.take(splits[rows]),
                "label": task.label_column(labels[rows], bundle.manifest),
                "used_for": unknown if uses is None else SPLIT_NAMES.take(uses[rows]),
            }
            if with_embeddings:
                columns["embedding"] = as_lists(batch.embeddings.cpu().numpy())
            return pa.table(columns)

        write_predictions(output, map(table, _every_output(learner, bundle)))


def _every_output(learner: Learner, bundle: Bundle) -> Iterator[Outputs]:
    """In the batches that `evaluate` makes, so that these are the predictions that it scored."""
    loader, groups = learner.inputs.loader(bundle), learner.inputs.batched_together(bundle).values()
    is_ungrouped = np.ones(bundle.num_rows, bool)
    for rows in groups:
        is_ungrouped[rows] = False
    for rows in filter(len, [np.flatnonzero(is_ungrouped), *groups]):
        yield from finite_outputs(learner, loader, rows, bundle)


def _notes_on_seen_nodes(uses: Uses | None) -> list[str]:
    if uses is None or not uses.any():
        return []
    trained, validated = (np.count_nonzero(uses == split) for split in (Split.TRAIN, Split.VALID))
    return [
        f"The run was trained on {trained:,} of these nodes and validated on {validated:,}, "
        "as `used_for` shows. Judge the predictions by the others."
    ]
