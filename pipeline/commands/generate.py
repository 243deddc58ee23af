"""`pipeline generate`: a synthetic graph as raw files, written a block at a time."""

import io
import shutil
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
from numpy.typing import NDArray
from zlib_ng import gzip_ng

from hopmill.bundle import Split
from hopmill.errors import InputError
from hopmill.files import rename, replacing, write_text
from hopmill.layout import SYNTHETIC_PREFIX
from hopmill.progress import progress
from pipeline.sources.base import RawGraph, Table
from pipeline.sources.ogb import CSV_FILES
from pipeline.sources.synthetic import SyntheticSource

BLOCK_VALUES = 1 << 21

Blocks = Iterable[NDArray[Any]]
Reader = Callable[[Table], Blocks]


def generate(dataset: str, folder: Path, layout: str, compress: bool) -> None:
    if not dataset.startswith(SYNTHETIC_PREFIX):
        raise InputError(f"{dataset} is not a synthetic graph. Try synthetic:demo.")
    graph, folder = SyntheticSource(dataset).graph, folder.resolve()
    staging = folder / ".partial"
    if folder.exists() and set(folder.iterdir()) - {staging}:
        raise InputError(f"{folder} is not empty. Name a new or empty folder.")
    shutil.rmtree(staging, ignore_errors=True)
    shape = graph.shape
    edge_passes = 2 if layout == "ogb-binary" else 1
    rows = edge_passes * shape.edges + (2 - (layout == "parquet")) * shape.nodes + shape.targets

    with progress("generating", rows, "rows") as advance:

        def read(table: Table) -> Iterator[NDArray[Any]]:
            start, size = 0, max(BLOCK_VALUES // table.columns, 1)
            while len(block := table.read(start, start + size)):
                yield block
                start += len(block)
                advance(len(block))

        if layout == "parquet":
            _write_tables(staging, graph, read)
        else:
            _write_ogb(staging, graph, read, layout == "ogb-binary", compress)
    write_text(staging / "RELEASE_v1.txt", f"A synthetic graph, made by Hopmill: {dataset}\n")
    # Last comes what makes it a dataset.
    for path in sorted(staging.iterdir(), key=lambda path: path.stem in ("raw", "nodes")):
        rename(path, folder / path.name)
    staging.rmdir()


def _write_tables(folder: Path, graph: RawGraph, read: Reader) -> None:
    assert graph.labels is not None
    assert isinstance(graph.split, Mapping)
    labels, codes = graph.labels, np.zeros(graph.shape.nodes, np.int8)
    for split, table in graph.split.items():
        for nodes in read(table):
            codes[nodes[:, 0]] = split
    names = pa.array([split.name.lower() if split else None for split in Split])

    def node_tables() -> Iterator[pa.Table]:
        start = 0
        for features in read(graph.features[0]):
            stop = start + len(features)
            yield pa.table(
                {
                    "id": np.arange(start, stop),
                    "label": pa.array(labels.read(start, stop)[:, 0], pa.int64(), from_pandas=True),
                    "split": names.take(codes[start:stop]),
                    "x": pa.FixedSizeListArray.from_arrays(features.ravel(), features.shape[1]),
                }
            )
            start = stop

    edges = chain([np.empty((0, 2), np.int64)], read(graph.pairs))
    edge_tables = (pa.table({"source": pairs[:, 0], "target": pairs[:, 1]}) for pairs in edges)
    _write_parquet(folder / "edges.parquet", edge_tables)
    _write_parquet(folder / "nodes.parquet", node_tables())


def _write_parquet(path: Path, tables: Iterator[pa.Table]) -> None:
    first = next(tables)
    with replacing(path) as file, pyarrow.parquet.ParquetWriter(file, first.schema) as writer:
        for table in filter(len, chain([first], tables)):
            writer.write_table(table)


def _write_ogb(
    folder: Path, graph: RawGraph, read: Reader, is_binary: bool, compress: bool
) -> None:
    assert graph.labels is not None
    assert isinstance(graph.split, Mapping)
    shape, raw = graph.shape, folder / "raw"
    features, labels = read(graph.features[0]), read(graph.labels)
    nodes, edges = [np.array([[shape.nodes]])], [np.array([[shape.edges]])]
    if is_binary:
        # All the sources, and then all the targets.
        endpoints = (block[:, side] for side in (0, 1) for block in read(graph.pairs))
        _write_npz(
            raw / "data.npz",
            compress,
            edge_index=("<i8", (2, shape.edges), endpoints),
            node_feat=("<f4", (shape.nodes, shape.features), features),
            num_nodes_list=("<i8", (1,), nodes),
            num_edges_list=("<i8", (1,), edges),
        )
        _write_npz(raw / "node-label.npz", compress, node_label=("<f4", (shape.nodes, 1), labels))
    else:
        contents = read(graph.pairs), features, labels, nodes, edges
        for name, blocks in zip(CSV_FILES, contents, strict=True):
            _write_csv(raw / f"{name}.gz", blocks)
    for split, table in graph.split.items():
        _write_csv(folder / "split" / "random" / f"{split.name.lower()}.csv.gz", read(table))


def _write_csv(path: Path, blocks: Blocks) -> None:
    options = pyarrow.csv.WriteOptions(include_header=False)
    with replacing(path) as file, gzip_ng.GzipNGFile("", "wb", 2, file, mtime=0) as packed:
        for block in blocks:
            text = io.BytesIO()
            table = pa.table({str(index): column for index, column in enumerate(block.T)})
            pyarrow.csv.write_csv(table, text, options)
            packed.write(text.getvalue())


def _write_npz(path: Path, compress: bool, **arrays: tuple[str, tuple[int, ...], Blocks]) -> None:
    method = zipfile.ZIP_DEFLATED if compress else zipfile.ZIP_STORED
    with replacing(path) as file, zipfile.ZipFile(file, "w", method, compresslevel=1) as archive:
        for key, (dtype, shape, blocks) in arrays.items():
            with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                header = {"descr": dtype, "fortran_order": False, "shape": shape}
                np.lib.format.write_array_header_1_0(member, header)
                for block in blocks:
                    member.write(np.ascontiguousarray(block, dtype).data)
