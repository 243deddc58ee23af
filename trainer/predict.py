"""`trainer predict`: one line for each row of a bundle, streamed to a file."""

from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute
import pyarrow.csv
import pyarrow.parquet
import torch

from hopmill.errors import InputError
from hopmill.files import replacing
from hopmill.progress import say
from trainer.bundle import Bundle, Manifest
from trainer.checkpoint import Checkpoint
from trainer.ids import read_ids
from trainer.inference import Inferred, infer
from trainer.job import scored_splits
from trainer.metrics import margins_of, probability_of
from trainer.runs import Run
from trainer.spreadsheets import CsvCells

WRITERS = {".parquet": pyarrow.parquet.ParquetWriter, ".csv": pyarrow.csv.CSVWriter}
# Each write is a row group in Parquet, and readers are slow on many small ones.
BATCHES_PER_WRITE = 32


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
    model, trained_on = checkpoint.restore(bundle, device), checkpoint.trained_on

    if trained_on.task != "multiclass":
        say(
            f"Predicting a class above a probability of {probability_of(checkpoint.threshold):.3g}."
        )
    ids, batches = read_ids(bundle), model.batches(bundle)
    groups = [np.arange(len(ids))]
    if model.rows_interact:
        # The batches that `evaluate` makes, so that these are the predictions it scored.
        scored = [*scored_splits(bundle, checkpoint.settings["scored_nodes"]).values()]
        groups = [np.delete(groups[0], np.concatenate(scored)), *scored]
    tables: Iterator[pa.Table] = (
        _table(trained_on, checkpoint.threshold, ids.take(batch.rows), batch, with_embeddings)
        for group in filter(len, groups)
        for batch in infer(model, batches, group)
    )
    csv = CsvCells()
    if suffix == ".csv":
        tables = map(csv.flatten, tables)
    first = next(tables)
    tables = chain([first], tables)
    with replacing(output) as file, WRITERS[suffix](file, first.schema) as writer:
        while group := list(islice(tables, BATCHES_PER_WRITE)):
            writer.write_table(pa.concat_tables(group))
    if csv.escaped:
        say(
            f"Escaped {csv.escaped:,} ids or class names with a leading ', as a spreadsheet would "
            "run them as formulas. A .parquet output has them exactly."
        )
    return len(ids)


def _holds_predictions(path: Path) -> bool:
    try:
        is_csv = path.suffix.lower() == ".csv"
        schema = pyarrow.csv.open_csv(path).schema if is_csv else pyarrow.parquet.read_schema(path)
    except pa.ArrowInvalid:
        return False
    return bool(schema.names[:2] == ["id", "prediction"])


def _table(
    trained_on: Manifest, threshold: float, ids: pa.Array, batch: Inferred, with_embeddings: bool
) -> pa.Table:
    classes, logits = pa.array(trained_on.classes), batch.logits.cpu()
    chosen = (margins_of(trained_on.task, logits) > threshold).numpy()
    columns = {"id": ids.cast(pa.string()) if ids.type == pa.large_string() else ids}
    if trained_on.task == "multilabel":
        offsets = np.concatenate([[0], chosen.sum(axis=1).cumsum()])
        columns["prediction"] = pa.ListArray.from_arrays(offsets, classes.take(chosen.nonzero()[1]))
        by_class = zip(trained_on.classes, logits.sigmoid().T.numpy(), strict=True)
        columns |= {f"probability_{name}": probabilities for name, probabilities in by_class}
    else:
        probabilities, is_binary = logits.softmax(dim=1), trained_on.task == "binary"
        shown = probabilities[:, 1] if is_binary else probabilities.amax(dim=1)
        predicted = chosen[:, 0].astype(int) if is_binary else logits.argmax(dim=1).numpy()
        columns["prediction"] = classes.take(predicted)
        columns["probability"] = shown.numpy()
    if with_embeddings:
        values = batch.embeddings.cpu().numpy()
        columns["embedding"] = pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])
    return pa.table(columns)
