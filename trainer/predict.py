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
from numpy.typing import NDArray

from hopmill.errors import InputError
from hopmill.files import replacing
from hopmill.progress import say
from trainer.bundle import Bundle, Manifest, Split
from trainer.checkpoint import Checkpoint
from trainer.evaluate import scorable_rows
from trainer.inference import infer
from trainer.runs import Run

WRITERS = {".parquet": pyarrow.parquet.ParquetWriter, ".csv": pyarrow.csv.CSVWriter}
# Each write is a row group in Parquet, and readers are slow on many small ones.
BATCHES_PER_WRITE = 32


def predict(run: Run, bundle: Bundle, device: torch.device, output: Path) -> int:
    """Predict with the seed that validated best. Returns the number of rows written."""
    suffix = output.suffix.lower()
    if suffix not in WRITERS:
        raise InputError(f"--output {output} must end in {' or '.join(WRITERS)}.")
    seeds = run.record().seeds
    checkpoints = (Checkpoint.load(run.checkpoint_path(seed)) for seed in seeds)
    checkpoint = max(checkpoints, key=lambda candidate: candidate.valid)
    if len(seeds) > 1:
        say(f"Using seed {checkpoint.seed}, the best on the validation split.")
    model, trained_on = checkpoint.restore(bundle, device), checkpoint.trained_on

    ids = bundle.array("node_index")
    groups = [np.arange(len(ids))]
    if model.rows_interact:
        # The batches that `evaluate` makes, so that these are the predictions it scored.
        most = checkpoint.settings["scored_nodes"]
        scored = [scorable_rows(bundle, split, most) for split in (Split.VALID, Split.TEST)]
        groups = [np.delete(groups[0], np.concatenate(scored)), *scored]
    tables: Iterator[pa.Table] = (
        _table(trained_on, ids[rows], logits, lists_as_text=suffix == ".csv")
        for group in filter(len, groups)
        for rows, logits in infer(model, bundle, group)
    )
    first = next(tables)
    tables = chain([first], tables)
    with replacing(output) as file, WRITERS[suffix](file, first.schema) as writer:
        while group := list(islice(tables, BATCHES_PER_WRITE)):
            writer.write_table(pa.concat_tables(group))
    return len(ids)


def _table(
    trained_on: Manifest, ids: NDArray[np.int64], logits: torch.Tensor, lists_as_text: bool
) -> pa.Table:
    classes = pa.array(trained_on.classes)
    if trained_on.task != "multilabel":
        probabilities = logits.softmax(dim=1)
        predicted = logits.argmax(dim=1)
        shown = probabilities[:, 1] if trained_on.task == "binary" else probabilities.amax(dim=1)
        return pa.table(
            {"id": ids, "prediction": classes.take(predicted.numpy()), "probability": shown.numpy()}
        )

    chosen = (logits > 0).numpy()
    offsets = np.concatenate([[0], chosen.sum(axis=1).cumsum()])
    lists = pa.ListArray.from_arrays(offsets, classes.take(chosen.nonzero()[1]))
    if lists_as_text:
        lists = pyarrow.compute.binary_join(lists.cast(pa.list_(pa.string())), ";")
    columns = zip(trained_on.classes, logits.sigmoid().T.numpy(), strict=True)
    return pa.table(
        {"id": ids, "prediction": lists} | {f"probability_{name}": p for name, p in columns}
    )
