"""`trainer predict`: one line for each row of a bundle, streamed to a Parquet or CSV file."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet
import torch

from hopmill.bundle import Bundle, Split
from hopmill.errors import InputError
from hopmill.files import replacing
from hopmill.progress import say
from trainer.data.rows import read_ids
from trainer.devices import INFERENCE_ADVICE, explaining_memory
from trainer.results.evaluate import finite_outputs
from trainer.runs.checkpoint import Checkpoint
from trainer.runs.folder import Run
from trainer.runs.training_data import SPLIT_NAMES, compare_with_training
from trainer.training.learner import Learner, Outputs

WRITERS = {".parquet": pyarrow.parquet.ParquetWriter, ".csv": pyarrow.csv.CSVWriter}
# Each write is a row group in Parquet, and readers are slow on many small ones.
WRITE_BYTES = 1 << 24
# A formula may also start after spaces, or with the full-width forms that some spreadsheets accept.
FORMULA_START = r"^(\s*[=+\-@\x{FF1D}\x{FF0B}\x{FF0D}\x{FF20}]|[\t\r])"
PLAIN_NUMBER = r"^[+-]\d+(\.\d+)?$"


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
        for note in (*notes, *task.prediction_notes(threshold)):
            say(note)
        if uses is not None and uses.any():
            say(
                f"The run was trained on {np.sum(uses == Split.TRAIN):,} of these nodes and "
                f"validated on {np.sum(uses == Split.VALID):,}, as `used_for` shows. "
                "Judge the predictions by the others."
            )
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
                values, width = batch.embeddings.cpu().numpy().ravel(), batch.embeddings.shape[1]
                columns["embedding"] = pa.FixedSizeListArray.from_arrays(values, width)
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


def check_output(path: Path) -> None:
    if path.suffix.lower() not in WRITERS:
        raise InputError(f"--output {path} must end in {' or '.join(WRITERS)}.")
    if path.exists() and path.stat().st_size and not _holds_predictions(path):
        raise InputError(f"{path} holds something other than predictions. Give another --output.")


def write_predictions(path: Path, tables: Iterator[pa.Table]) -> None:
    suffix, csv, tables = path.suffix.lower(), _CsvCells(), _joined(tables)
    if suffix == ".csv":
        tables = map(csv.flatten, tables)
    first = next(tables)
    with replacing(path) as file, WRITERS[suffix](file, first.schema) as writer:
        for table in chain([first], tables):
            writer.write_table(table)
    if csv.escaped:
        say(
            f"Escaped {csv.escaped:,} ids or class names with a leading ', as a spreadsheet would "
            "run them as formulas. A .parquet output has them exactly."
        )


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


class _CsvCells:
    """Makes flat columns, with no text that a spreadsheet would run as a formula."""

    def __init__(self) -> None:
        self.escaped = 0

    def flatten(self, table: pa.Table) -> pa.Table:
        columns: dict[str, pa.Array] = {}
        for name, chunks in zip(table.column_names, table.columns, strict=True):
            cells = chunks.combine_chunks()
            if pa.types.is_fixed_size_list(cells.type):
                values = cells.flatten().to_numpy().reshape(len(cells), -1)
                columns |= {f"{name}_{index}": column for index, column in enumerate(values.T)}
            elif pa.types.is_list(cells.type):
                items = self._escape(cells.values.cast(pa.string()))
                lists = pa.ListArray.from_arrays(cells.offsets, items, mask=cells.is_null())
                columns[name] = pc.binary_join(lists, ";")
            else:
                columns[name] = self._escape(cells) if cells.type == pa.string() else cells
        return pa.table(columns)

    def _escape(self, cells: pa.Array) -> pa.Array:
        is_formula = pc.and_not(
            pc.match_substring_regex(cells, FORMULA_START),
            pc.match_substring_regex(cells, PLAIN_NUMBER),
        )
        self.escaped += is_formula.true_count
        return pc.if_else(is_formula, pc.binary_join_element_wise("'", cells, ""), cells)
