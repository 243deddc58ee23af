"""`trainer predict`: one line for each row of a bundle, streamed to a Parquet or CSV file."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, NamedTuple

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
from trainer.data.batches import Loader
from trainer.data.rows import read_ids, read_times
from trainer.devices import INFERENCE_ADVICE, explaining_memory
from trainer.results.evaluate import finite_outputs
from trainer.results.reasons import Reasons, typical_rows
from trainer.runs.checkpoint import Checkpoint, predicting_seeds, threshold_of
from trainer.runs.folder import Run
from trainer.runs.training_data import SPLIT_NAMES, compare_with_training
from trainer.training.averaged import Averaged
from trainer.training.learner import Outputs, Predictor

SUFFIXES = ".parquet", ".csv"
# Each write is a row group in Parquet, and readers are slow on many small ones.
WRITE_BYTES = 1 << 24
# A formula may also start after spaces, or with the full-width forms that some spreadsheets accept.
FORMULA_START = r"^(\s*[=+\-@\x{FF1D}\x{FF0B}\x{FF0D}\x{FF20}]|[\t\r])"
PLAIN_NUMBER = r"^[+-]\d+(\.\d+)?$"


class Extras(NamedTuple):
    """The columns that are written only if asked for."""

    explain: bool = False
    probabilities: bool = False
    embeddings: bool = False


def predict(run: Run, bundle: Bundle, device: torch.device, output: Path, extras: Extras) -> None:
    check_output(output)
    checkpoints = Checkpoint.all_of(run)
    with explaining_memory(device, INFERENCE_ADVICE):
        seeds = [each.restore(run, bundle) for each in predicting_seeds(checkpoints)]
        learner = (Averaged(seeds) if seeds[1:] else seeds[0]).to(device)
        task, threshold = learner.task, threshold_of(checkpoints)
        _prepare_for(extras, learner, checkpoints[0].model)
        if seeds[1:]:
            say(f"Using the mean of {len(seeds)} seeds.")
        elif checkpoints[1:]:
            say(f"Using seed {checkpoints[0].seed}, the best on the validation split.")
        loader = learner.inputs.loader(bundle)
        reasons = (
            Reasons(learner, bundle, typical_rows(run, learner, bundle)) if extras.explain else None
        )
        uses, _, notes = compare_with_training(run, bundle)
        for note in (*notes, *learner.notes_on(bundle), *task.prediction_notes(threshold)):
            say(note)
        if uses is not None and uses.any():
            say(
                f"The run was trained on {np.sum(uses == Split.TRAIN):,} of these "
                f"{bundle.manifest.row_noun} and "
                f"validated on {np.sum(uses == Split.VALID):,}, as `used_for` shows."
                + ("" if uses.all() else " Judge the predictions by the others.")
            )
        ids, splits, labels = read_ids(bundle), bundle.array("split"), bundle.array("labels")
        times = _as_written(read_times(bundle), output) if bundle.manifest.is_timed else None
        id_type = pa.string() if ids.type == pa.large_string() else ids.type

        def table(batch: Outputs) -> pa.Table:
            rows, unknown = batch.rows, pa.repeat("unknown", len(batch.rows))
            columns = {
                "id": ids.take(rows).cast(id_type),
                **({} if times is None else {"time": times.take(rows)}),
                **task.prediction_columns(batch.values.cpu(), threshold),
                **(task.probability_columns(batch.values.cpu()) if extras.probabilities else {}),
                "split": SPLIT_NAMES.take(splits[rows]),
                "label": task.label_column(labels[rows], bundle.manifest),
                "used_for": unknown if uses is None else SPLIT_NAMES.take(uses[rows]),
            }
            if reasons:
                columns["reasons"] = pa.array(reasons.of(batch), pa.string())
            if extras.embeddings:
                values, width = batch.embeddings.cpu().numpy().ravel(), batch.embeddings.shape[1]
                columns["embedding"] = pa.FixedSizeListArray.from_arrays(values, width)
            return pa.table(columns)

        write_predictions(output, map(table, _every_output(learner, bundle, loader)))


def _prepare_for(extras: Extras, learner: Predictor, model: str) -> None:
    if extras.explain and not learner.can_explain:
        raise InputError(
            f"{model} cannot give reasons, since a node's score depends on the rest of its batch. "
            "Leave out --explain, or train --model auto on a hops bundle."
        )
    if extras.probabilities and not learner.task.has_classes:
        raise InputError("A regression has no probabilities. Leave out --probabilities.")
    if extras.embeddings:
        learner.give_embeddings()


def _as_written(times: pa.Array, output: Path) -> pa.Array:
    """In CSV, dates have no more digits than they need."""
    if output.suffix.lower() == ".csv" and pa.types.is_timestamp(times.type):
        microseconds, zone = times.view(pa.int64()).to_numpy(), times.type.tz
        if not (zone or (microseconds % (86_400 * 10**6)).any()):
            return times.cast(pa.date32())
        if not (microseconds % 10**6).any():
            return times.cast(pa.timestamp("s", zone))
    return times


def _every_output(learner: Predictor, bundle: Bundle, loader: Loader) -> Iterator[Outputs]:
    """In the batches that `evaluate` makes, so that these are the predictions that it scored."""
    groups = learner.inputs.batched_together(bundle).values()
    is_ungrouped = np.ones(bundle.num_rows, bool)
    for rows in groups:
        is_ungrouped[rows] = False
    for rows in filter(len, [np.flatnonzero(is_ungrouped), *groups]):
        yield from finite_outputs(learner, loader, rows, bundle)


def check_output(path: Path) -> None:
    if path.suffix.lower() not in SUFFIXES:
        raise InputError(f"--output {path} must end in {' or '.join(SUFFIXES)}.")
    if path.exists() and path.stat().st_size and not _holds_predictions(path):
        raise InputError(f"{path} holds something other than predictions. Give another --output.")


def write_predictions(path: Path, tables: Iterator[pa.Table]) -> None:
    suffix, csv, tables = path.suffix.lower(), _CsvCells(), _joined(tables)
    if suffix == ".csv":
        tables = map(csv.flatten, tables)
    first = next(tables)
    new_writer = pyarrow.csv.CSVWriter if suffix == ".csv" else _parquet_writer
    with (
        replacing(path) as file,
        new_writer(file, first.schema) as writer,
        ThreadPoolExecutor(1) as pool,
    ):
        # Arrow writes on one core, so each table is written while the next is predicted.
        writing = pool.submit(writer.write_table, first)
        for table in tables:
            writing.result()
            writing = pool.submit(writer.write_table, table)
        writing.result()
    if csv.escaped:
        what = "ids or class names" + ", or reasons," * ("reasons" in first.column_names)
        say(
            f"Escaped {csv.escaped:,} {what} with a leading ', as a spreadsheet would "
            "run them as formulas. A .parquet output has them exactly."
        )


def _parquet_writer(file: IO[bytes], schema: pa.Schema) -> pyarrow.parquet.ParquetWriter:
    """Ids and scores hardly repeat, so to try a dictionary on them would only cost time."""
    repeating = [
        f"{field.name}.list.element" if pa.types.is_list(field.type) else field.name
        for field in schema
        if not (field.name in ("id", "embedding") or pa.types.is_floating(field.type))
    ]
    return pyarrow.parquet.ParquetWriter(file, schema, use_dictionary=repeating)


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
    return [name for name in schema.names if name != "time"][:2] == ["id", "prediction"]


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
