"""`trainer predict`: one line for each row of a bundle, streamed to a file."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import torch

from hopmill.bundle import Bundle
from hopmill.errors import InputError
from hopmill.files import replacing
from hopmill.progress import say
from trainer.checkpoint import Checkpoint
from trainer.finite import checked
from trainer.inference import infer
from trainer.job import batched_together
from trainer.prediction_columns import PredictionColumns
from trainer.runs import Run
from trainer.spreadsheets import CsvCells
from trainer.training_data import compare_with_training

WRITERS = {".parquet": pyarrow.parquet.ParquetWriter, ".csv": pyarrow.csv.CSVWriter}
# Each write is a row group in Parquet, and readers are slow on many small ones.
WRITE_BYTES = 1 << 24


def predict(
    run: Run, bundle: Bundle, device: torch.device, output: Path, with_embeddings: bool
) -> int:
    """Predict with the seed that validated best. Returns the number of rows written."""
    suffix = output.suffix.lower()
    if suffix not in WRITERS:
        raise InputError(f"--output {output} must end in {' or '.join(WRITERS)}.")
    if output.exists() and output.stat().st_size and not _holds_predictions(output):
        raise InputError(f"{output} holds something other than predictions. Give another --output.")
    seeds = run.record().seeds
    checkpoints = (Checkpoint.load(run.checkpoint_path(seed)) for seed in seeds)
    checkpoint = max(checkpoints, key=lambda candidate: candidate.valid)
    if len(seeds) > 1:
        say(f"Using seed {checkpoint.seed}, the best on the validation split.")
    model = checkpoint.restore(bundle, device)

    comparison = compare_with_training(run, bundle)
    comparison.say_notes()
    columns = PredictionColumns(checkpoint, bundle, comparison.uses, with_embeddings)
    for line in columns.explain():
        say(line)

    every_row, batches = np.arange(len(bundle.array("split"))), model.batches(bundle)
    groups = [every_row]
    if model.rows_interact:
        # The batches that `evaluate` makes, so that these are the predictions it scored.
        scored = [*batched_together(bundle, checkpoint.settings["scored_nodes"]).values()]
        groups = [np.delete(every_row, np.concatenate(scored)), *scored]
    tables = _joined(
        columns.table(batch)
        for group in filter(len, groups)
        for batch in checked(infer(model, batches, group), bundle)
    )
    csv = CsvCells()
    if suffix == ".csv":
        tables = map(csv.flatten, tables)
    first = next(tables)
    with replacing(output) as file, WRITERS[suffix](file, first.schema) as writer:
        for table in chain([first], tables):
            writer.write_table(table)
    if csv.escaped:
        say(
            f"Escaped {csv.escaped:,} ids or class names with a leading ', as a spreadsheet would "
            "run them as formulas. A .parquet output has them exactly."
        )
    return len(every_row)


def _joined(tables: Iterator[pa.Table]) -> Iterator[pa.Table]:
    """The same rows, in tables of about WRITE_BYTES."""
    waiting, waiting_bytes = [], 0
    for table in tables:
        waiting.append(table)
        waiting_bytes += table.nbytes
        if waiting_bytes >= WRITE_BYTES:
            yield pa.concat_tables(waiting)
            waiting, waiting_bytes = [], 0
    if waiting:
        yield pa.concat_tables(waiting)


def _holds_predictions(path: Path) -> bool:
    try:
        is_csv = path.suffix.lower() == ".csv"
        schema = pyarrow.csv.open_csv(path).schema if is_csv else pyarrow.parquet.read_schema(path)
    except pa.ArrowInvalid:
        return False
    return bool(schema.names[:2] == ["id", "prediction"])
