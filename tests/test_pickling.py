"""A dataset can be sent to a cluster's worker at any time, without its data."""

import gc
import shutil
from collections.abc import Mapping

import cloudpickle
import numpy as np
import pyarrow as pa
import pytest
import torch

from pipeline.dataset import Dataset
from pipeline.sources.tables.source import TableSource
from tests.support import layouts
from tests.support.graphs import random_graph
from tests.support.servers import serving
from tests.support.tables import Tables

NODES = 6000  # So that any whole array is larger than the pickle may be.


def zipped(folder):
    return shutil.make_archive(folder, "zip", folder)


def with_saved_split(graph, folder):
    splits = graph.write_binary(folder) / "split/random"
    shutil.rmtree(splits)
    splits.mkdir()
    torch.save(graph.splits, splits / "split_dict.pt")
    return folder


def planetoid(_, folder):
    graph = random_graph(0, nodes=30, edges=50, features=2)
    graph.splits = {"train": np.arange(5), "test": np.arange(25, 30)}
    return layouts.write_planetoid(graph, folder)


def arrays(graph, folder):
    folder.mkdir()
    for name in ("edges", "features", "labels"):
        np.save(folder / f"{name}.npy", getattr(graph, name))
    return folder


WRITERS = {
    "OGB text": lambda graph, folder: graph.write_csv(folder),
    "OGB text, zipped": lambda graph, folder: zipped(graph.write_csv(folder)),
    "OGB binary": lambda graph, folder: graph.write_binary(folder, compressed=False),
    "OGB binary, zipped": lambda graph, folder: zipped(graph.write_binary(folder, "F")),
    "saved split": with_saved_split,
    "GraphSAINT": layouts.write_graphsaint,
    "Reddit": layouts.write_reddit,
    "PPI": lambda graph, folder: layouts.write_ppi([graph] * 3, folder),
    "Planetoid": planetoid,
    "Zarr, zipped": lambda graph, folder: zipped(_zarr(graph, folder)),
    "synthetic": lambda *_: f"synthetic:demo,nodes={NODES}",
    "CSV": lambda graph, folder: Tables.of(graph).write(folder),
    "gzip": lambda graph, folder: Tables.of(graph).write(folder, "csv.gz"),
    "Parquet": lambda graph, folder: Tables.of(graph).write(folder, "parquet"),
    "npy": arrays,
    "URL": lambda graph, folder: Tables.of(graph).write(folder, "parquet"),
}


def _zarr(graph, folder):
    graph.edges = graph.edges[:200]
    return layouts.write_zarr(graph, folder, chunks=(NODES, 2))


def rows_of(source, start, stop):
    if not isinstance(source, TableSource):
        graph = source.graph
        splits = graph.split.values() if isinstance(graph.split, Mapping) else [graph.split]
        tables = (graph.edges, *graph.features, graph.labels, *splits)
        return [table.read(start, stop) for table in tables]
    found = []
    for columns in source.schema.tables:
        table, indices = columns.table, range(len(columns.table.names))
        if not table.rows:
            table.set_segments([table.file(0).scan().segments])
        pieces = [piece.columns(indices) for piece in table.read(start, stop, indices)]
        found += [pa.concat_arrays(cells).to_pylist() for cells in zip(*pieces, strict=True)]
        found.append(columns.sample.texts(0))
    return found


@pytest.mark.parametrize("layout", WRITERS)
def test_a_pickled_dataset_reads_the_same_rows(layout, toy, tmp_path):
    graph = random_graph(0, nodes=NODES, edges=NODES, features=2, targets=NODES)
    with serving(tmp_path) as server:
        place = WRITERS[layout](graph, toy)
        dataset = Dataset(
            f"{server.url}/toy" if layout == "URL" else str(place), tmp_path / "root", None
        )
        pickles = [cloudpickle.dumps(dataset)]
        assert dataset.shape.nodes
        pickles.append(cloudpickle.dumps(dataset))
        rows_of(dataset.source, 0, 3)
        pickles.append(cloudpickle.dumps(dataset))
        expected = rows_of(dataset.source, 3, NODES)
        assert max(map(len, pickles)) < 4 * NODES

        del dataset
        gc.collect()  # Or the copies would share what the original has open.
        for pickled in reversed(pickles):
            np.testing.assert_equal(rows_of(cloudpickle.loads(pickled).source, 3, NODES), expected)
