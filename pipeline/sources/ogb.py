"""OGB's node property layouts, CSV and binary."""

from collections.abc import Mapping
from functools import partial
from pathlib import PurePosixPath

from hopmill.bundle import Split
from hopmill.errors import InputError
from pipeline.engine.shared import Shared
from pipeline.sources.archives import Bytes
from pipeline.sources.base import ArrayTable, GraphShape, NamedFiles, RawGraph, Source, Table
from pipeline.sources.folders import Folder
from pipeline.sources.npy import NpyTable, npz_members
from pipeline.sources.numeric_csv import CsvTable
from pipeline.sources.pickles import read_saved_split

BINARY_FILES = ("data.npz", "node-label.npz")
BINARY_COUNTS = ("num_nodes_list", "num_edges_list")
COUNTS = ("num-node-list.csv", "num-edge-list.csv")
CSV_FILES = ("edge.csv", "node-feat.csv", "node-label.csv", *COUNTS)
SPLITS = {"train": Split.TRAIN, "valid": Split.VALID, "test": Split.TEST}
SPLIT_FILES = tuple(f"{name}.csv" for name in SPLITS)
SAVED_SPLIT = "split_dict.pt"


def find_ogb(raw: Folder) -> Source | None:
    if not _holds_any(raw, BINARY_FILES + CSV_FILES):
        return None
    _find(raw, "data.npz", "edge.csv")  # Refuses a folder that has both layouts.
    needed = dict.fromkeys(BINARY_FILES if _holds_any(raw, BINARY_FILES) else CSV_FILES, raw)
    if splits := _split_folder(raw):
        _find(splits, SAVED_SPLIT, "train.csv")  # Refuses both forms of the split.
        names = [SAVED_SPLIT] if SAVED_SPLIT in splits.names else SPLIT_FILES
        needed |= dict.fromkeys(names, splits)
    found = {
        name: _find(folder, name) or f"{folder.name}/{name.replace('.csv', '.csv.gz')}"
        for name, folder in needed.items()
    }
    if splits is None:
        found["split"] = f"{PurePosixPath(raw.name).parent}/split/*/train.csv.gz"
    return NamedFiles(raw.name, found, _open)


def _holds_any(folder: Folder, names: tuple[str, ...]) -> bool:
    return any(name.removesuffix(".gz") in names for name in folder.names)


def _find(folder: Folder, *forms: str) -> Bytes | None:
    """The one file that has any of these names, gzipped or not."""
    names = (form + ending for form in forms for ending in ("", ".gz"))
    files = list(filter(None, map(folder.file, names)))
    if len(files) > 1:  # If one were picked, an edit to the other would be silently ignored.
        both = ", ".join(file.name for file in files)
        raise InputError(f"Two files hold the same thing: {both}. Keep only one there.")
    return files[0] if files else None


def _split_folder(raw: Folder) -> Folder | None:
    """The one folder under split/, which lies beside the raw folder or else inside it."""
    for place in (*raw.parents(), raw):
        folders = (entry for _, entry in place.glob("split/*") if isinstance(entry, Folder))
        schemes = [each for each in folders if _holds_any(each, (SAVED_SPLIT, *SPLIT_FILES))]
        if len(schemes) > 1:
            names = ", ".join(scheme.name for scheme in schemes)
            raise InputError(f"{place.name}/split holds several splits: {names}. Keep only one.")
        if schemes:
            return schemes[0]
    return None


def _open(files: Mapping[str, Bytes]) -> RawGraph:
    split, targets = _open_split(files)
    if "data.npz" in files:
        checked = npz_members(files["data.npz"], ("edge_index", "node_feat", *BINARY_COUNTS))
        checked |= npz_members(files["node-label.npz"], ["node_label"])
        counts: dict[str, Table] = {key: NpyTable(checked[key]) for key in BINARY_COUNTS}
        nodes, num_edges = map(_read_count, counts.values())
        edges, features, labels = _open_arrays(checked, nodes, num_edges)
    else:
        checked = {name: file for name, file in files.items() if file.name.endswith(".csv")}
        counts = {PurePosixPath(files[key].name).name: CsvTable(files[key], 1) for key in COUNTS}
        nodes, num_edges = map(_read_count, counts.values())
        edges = CsvTable(files["edge.csv"], columns=2)
        features, labels = CsvTable(files["node-feat.csv"]), CsvTable(files["node-label.csv"])
    return RawGraph(
        GraphShape(nodes, num_edges, features.columns, targets, labels.columns),
        edges,
        [features],
        labels,
        split,
        counts_from=" and ".join(counts),
        checks={key: file.check for key, file in checked.items()},
        held_bytes=32 * targets * (SAVED_SPLIT in files),
    )


def _open_split(files: Mapping[str, Bytes]) -> tuple[Mapping[Split, Table], int]:
    """Each split's nodes, and how many they have in all."""
    if (saved := files.get(SAVED_SPLIT)) is None:
        text = {split: CsvTable(files[f"{name}.csv"], 1) for name, split in SPLITS.items()}
        return text, sum(table.count_rows() for table in text.values())
    vectors = Shared(read_saved_split, saved, list(SPLITS))
    tables = {
        split: ArrayTable(f"{saved.name}[{name!r}]", 1, partial(lambda at: vectors.get()[at], at))
        for at, (name, split) in enumerate(SPLITS.items())
    }
    return tables, sum(map(len, vectors.get()))


def _open_arrays(members: Mapping[str, Bytes], nodes: int, num_edges: int) -> list[Table]:
    edges = NpyTable(members["edge_index"], transposed=True)
    if edges.columns != 2 or len(edges.shape) != 2:
        raise InputError(f"{edges.name} has shape {edges.shape}, and must have shape (2, edges).")
    features, labels = NpyTable(members["node_feat"]), NpyTable(members["node_label"])
    # The arrays' headers show a mismatch now, long before ingest would reach the last block.
    for table, rows in ((edges, num_edges), (features, nodes), (labels, nodes)):
        if table.rows != rows:
            raise InputError(
                f"{table.name} has shape {table.shape}, and {' and '.join(BINARY_COUNTS)} give "
                f"{nodes:,} nodes and {num_edges:,} edges."
            )
    return [edges, features, labels]


def _read_count(table: Table) -> int:
    values = table.read(0, 2).ravel()
    if len(values) != 1 or not (float(values[0]).is_integer() and values[0] >= 0):
        raise InputError(f"{table.name} must hold one whole number, as the dataset is one graph.")
    return int(values[0])
