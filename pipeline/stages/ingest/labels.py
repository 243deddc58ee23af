"""Writes each node's label to the store: a class, a 0/1 column for each class, or a number."""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hopmill.bundle import NO_LABEL, Split, has_label
from pipeline.engine.builds import Receipt
from pipeline.engine.phases import Work
from pipeline.sources.base import RawGraph
from pipeline.stages.ingest.blocks import (
    block_units,
    class_labels,
    in_pieces,
    multiple_labels,
    number_labels,
    read_rows,
)
from pipeline.stages.ingest.parts import rows_among
from pipeline.stages.ingest.storing import Storing


def label_work(storing: Storing) -> list[Work]:
    stream = storing.graph.labels.stream if storing.graph.labels else None
    return block_units("labels", stream, storing.labels.layout, partial(_write, storing))


def count_labelled(storing: Storing) -> Receipt:
    labels, codes = storing.labels, storing.split.read(0)
    counts = np.zeros(len(Split), np.int64)
    for block, values in enumerate(labels.read_blocks()):
        in_block = codes[slice(*labels.layout.bounds(block))]
        counts += np.bincount(in_block[has_label(values)], minlength=len(Split))
    return Receipt(found={f"{s.name.lower()}_labelled": int(counts[s]) for s in [*Split][1:]})


def label_values(storing: Storing) -> list[int]:
    """0 to the largest label. But any two labels, such as 1 and 2, are just two classes."""
    if storing.graph.classes is not None:
        return list(range(len(storing.graph.classes)))
    if (columns := storing.geometry.shape.label_columns) > 1:
        return list(range(columns))
    seen = {label for labels in storing.build.all_found("largest_labels") for label in labels}
    return sorted(seen) if len(seen) == 2 else list(range(max(seen, default=-1) + 1))


def label_dtype(graph: RawGraph) -> str:
    return (
        "float64" if graph.is_regression else "int8" if graph.shape.label_columns > 1 else "int32"
    )


def read_labels(graph: RawGraph, start: int, stop: int) -> NDArray[Any]:
    """Of these nodes, as they are stored."""
    _, last = rows_among(graph.type_ranges[0], start, stop)
    no_label, columns = np.nan if graph.is_regression else NO_LABEL, graph.shape.label_columns
    shape = (stop - start, columns) if columns > 1 else (stop - start,)
    labels = np.full(shape, no_label, label_dtype(graph))
    if (table := graph.labels) and start < last:
        as_classes = class_labels if table.columns == 1 else multiple_labels
        convert = number_labels if graph.is_regression else as_classes
        given = read_rows(graph, table, start, last, graph.shape.predicted_nodes)
        for first, piece in in_pieces(given, start):
            labels[first - start :][: len(piece)] = convert(table, first, piece)
    return labels


def _write(storing: Storing, block: int) -> Receipt:
    graph, layout = storing.graph, storing.labels.layout
    start, stop = layout.bounds(block)
    _, last = rows_among(graph.type_ranges[0], start, stop)
    labels = read_labels(graph, start, stop)
    is_labelled = has_label(labels)
    found: dict[str, Any] = {"unlabelled": max(last - start, 0) - int(is_labelled.sum())}
    if not graph.is_regression:
        # The largest three tell both how many classes there are, and whether only two.
        found["largest_labels"] = np.unique(labels[is_labelled])[-3:].tolist()
    return Receipt(chunks=storing.labels.write(block, labels), found=found)
