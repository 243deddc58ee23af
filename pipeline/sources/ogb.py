"""OGB's node property layouts, CSV and binary, in a folder or in its zip."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import TypeVar

from hopmill.errors import InputError
from pipeline.sources.archives import Bytes, FileBytes, zip_members
from pipeline.sources.base import GraphShape, RawGraph, Table
from pipeline.sources.npy import NpyTable
from pipeline.sources.numeric_csv import CsvTable
from pipeline.sources.saved_split import read_saved_split
from trainer.bundle import Split

BINARY_FILES = ("data.npz", "node-label.npz")
CSV_FILES = (
    "edge.csv",
    "node-feat.csv",
    "node-label.csv",
    "num-node-list.csv",
    "num-edge-list.csv",
)
SPLITS = {"train": Split.TRAIN, "valid": Split.VALID, "test": Split.TEST}
SAVED_SPLIT = "split_dict.pt"
FileT = TypeVar("FileT", Path, Bytes)
# From a dataset's folder, its raw/ may hold the top folder, which has a raw/ of its own.
SEARCHED_FOLDERS = ("", "raw/", "raw/raw/", "raw/*/raw/", "*/raw/")


def find_ogb(location: Path) -> "OgbSource | None":
    """The dataset that `location` is or holds. A folder is preferred to the zip it came from."""
    if location.is_file():
        return _from_zip(location) if location.suffix.lower() == ".zip" else None
    for folder in SEARCHED_FOLDERS:
        raws = {path.parent for path in location.glob(f"{folder}*") if _is_raw_file(path.name)}
        if raw := _only(sorted(raws), f"{location} holds several datasets"):
            return _from_folder(raw)
    zips = [*location.glob("[!.]*.zip"), *location.glob("raw/[!.]*.zip")]
    archive = _only(sorted(zips), f"{location} holds several zip files")
    return _from_zip(archive) if archive else None


def _is_raw_file(name: str) -> bool:
    return _plain_name(name) in BINARY_FILES + CSV_FILES


def _plain_name(name: str) -> str:
    return name.rpartition("/")[2].removesuffix(".gz")


def _only(paths: list[Path], problem: str) -> Path | None:
    if len(paths) > 1:
        raise InputError(f"{problem}: {', '.join(map(str, paths))}. Keep only one there.")
    return paths[0] if paths else None


def _from_folder(raw: Path) -> "OgbSource":
    # Beside the raw folder or, if that is a link, beside what it points to; or inside it.
    places = [folder / "split" for folder in (raw.absolute().parent, raw.resolve().parent, raw)]
    split = next(filter(Path.is_dir, places), places[0])
    paths, missing = _choose(
        {path.name: path for path in raw.iterdir()},
        {path.relative_to(split).as_posix(): path for path in split.glob("*/*")},
        raw,
        split,
    )
    files = {name: FileBytes(path) for name, path in paths.items()}
    return OgbSource(str(raw), paths, files, missing)


def _from_zip(path: Path) -> "OgbSource":
    members = zip_members(FileBytes(path))
    raws = {PurePosixPath(name).parent for name in members if _is_raw_file(name)}
    raw = _only(sorted(path / folder for folder in raws), f"{path} holds several datasets")
    if raw is None:
        raise InputError(f"{path} holds no OGB dataset: it has no edge.csv.gz and no data.npz.")

    def inside(folder: Path) -> dict[str, Bytes]:
        return {
            (path / name).relative_to(folder).as_posix(): member
            for name, member in members.items()
            if (path / name).is_relative_to(folder)
        }

    split = raw.parent / "split"
    return OgbSource(
        str(path), {"the zip file": path}, *_choose(inside(raw), inside(split), raw, split)
    )


def _choose(
    in_raw: Mapping[str, FileT], in_split: Mapping[str, FileT], raw: Path, split: Path
) -> tuple[dict[str, FileT], str | None]:
    """The files that make up the dataset, by their names without .gz, and what is missing."""
    wanted = {SAVED_SPLIT, *(f"{name}.csv" for name in SPLITS)}
    folders = {name.partition("/")[0] for name in in_split if _plain_name(name) in wanted}
    scheme = _only([split / name for name in sorted(folders)], f"{split} holds several splits")
    scheme = scheme or split / "*"
    files = {raw / name: file for name, file in in_raw.items()}
    files |= {split / name: file for name, file in in_split.items()}

    def find(*forms: Path) -> Path | None:
        # To pick one of two forms would be to ignore, in silence, an edit to the other.
        names = (form.with_name(form.name + ending) for form in forms for ending in ("", ".gz"))
        return _only([name for name in names if name in files], "Two files hold the same thing")

    find(raw / "data.npz", raw / "edge.csv")
    find(scheme / SAVED_SPLIT, scheme / "train.csv")
    is_binary = any(name in in_raw for name in BINARY_FILES)
    needed = [raw / name for name in (BINARY_FILES if is_binary else CSV_FILES)]
    is_saved = scheme / SAVED_SPLIT in files
    needed += [scheme / SAVED_SPLIT] if is_saved else [scheme / f"{name}.csv" for name in SPLITS]
    found = {path: find(path) for path in needed}
    missing = (
        f"{path}{'.gz' if path.suffix == '.csv' else ''} is missing"
        for path in needed
        if not found[path]
    )
    return {path.name: files[form] for path, form in found.items() if form}, next(missing, None)


@dataclass
class OgbSource:
    name: str
    contents: Mapping[str, Path]
    files: Mapping[str, Bytes]
    missing: str | None

    @cached_property
    def graph(self) -> RawGraph:
        files = self.files
        splits, targets = _open_splits(files)
        is_binary = BINARY_FILES[0] in files
        return (_open_binary if is_binary else _open_csv)(files, splits, targets)


def _open_splits(files: Mapping[str, Bytes]) -> tuple[dict[Split, Table], int]:
    if SAVED_SPLIT in files:
        saved = read_saved_split(files[SAVED_SPLIT], list(SPLITS))
        return dict(zip(SPLITS.values(), saved, strict=True)), sum(table.rows for table in saved)
    tables = {split: CsvTable(files[f"{name}.csv"], columns=1) for name, split in SPLITS.items()}
    return dict(tables), sum(table.count_rows() for table in tables.values())


def _open_csv(files: Mapping[str, Bytes], splits: dict[Split, Table], targets: int) -> RawGraph:
    counts = [CsvTable(files[name], 1) for name in ("num-node-list.csv", "num-edge-list.csv")]
    features, labels = CsvTable(files["node-feat.csv"]), CsvTable(files["node-label.csv"])
    nodes, edges = map(_read_count, counts)
    return RawGraph(
        GraphShape(nodes, edges, features.columns, targets, labels.columns),
        CsvTable(files["edge.csv"], columns=2),
        features,
        labels,
        splits,
        counts_from=" and ".join(PurePosixPath(table.name).name for table in counts),
        checks={name: file.check for name, file in files.items() if file.name.endswith(".csv")},
    )


def _open_binary(files: Mapping[str, Bytes], splits: dict[Split, Table], targets: int) -> RawGraph:
    keys = ("edge_index", "node_feat", "num_nodes_list", "num_edges_list")
    members = _arrays(files["data.npz"], keys) | _arrays(files["node-label.npz"], ["node_label"])
    edges = NpyTable(members["edge_index"], transposed=True)
    if edges.columns != 2 or len(edges.shape) != 2:
        raise InputError(f"{edges.name} has shape {edges.shape}, and must have shape (2, edges).")
    features, labels = NpyTable(members["node_feat"]), NpyTable(members["node_label"])
    nodes, num_edges = (_read_count(NpyTable(members[key])) for key in keys[2:])
    graph = RawGraph(
        GraphShape(nodes, num_edges, features.columns, targets, labels.columns),
        edges,
        features,
        labels,
        splits,
        counts_from="num_nodes_list and num_edges_list",
        checks={key: member.check for key, member in members.items()},
    )
    # The headers give these away, so there is no need to wait for the last block.
    for table, rows in ((edges, num_edges), (features, nodes), (labels, nodes)):
        if table.rows != rows:
            raise InputError(
                f"{table.name} has shape {table.shape}, and {graph.counts_from} give "
                f"{nodes:,} nodes and {num_edges:,} edges."
            )
    return graph


def _arrays(npz: Bytes, keys: Iterable[str]) -> dict[str, Bytes]:
    members = {name.removesuffix(".npy"): member for name, member in zip_members(npz).items()}
    for key in keys:
        if key not in members:
            raise InputError(f"{npz.name} has no array {key}. It has: {', '.join(members)}.")
    return {key: members[key] for key in keys}


def _read_count(table: Table) -> int:
    values = table.read(0, 2).ravel()
    if len(values) != 1 or not (float(values[0]).is_integer() and values[0] >= 0):
        raise InputError(f"{table.name} must hold one whole number, as the dataset is one graph.")
    return int(values[0])
