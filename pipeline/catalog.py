"""The datasets that Hopmill knows by name."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

OGB_URL = "http://snap.stanford.edu/ogb/data/nodeproppred"
DGL_URL = "https://data.dgl.ai/dataset"
PLANETOID_URL = "https://github.com/kimiyoung/planetoid/raw/master/data"
DRIVE_URL = "https://drive.usercontent.google.com/download?id={}&confirm=t"
PLANETOID_ENDINGS = ("allx", "ally", "tx", "ty", "y", "graph", "test.index")


@dataclass(frozen=True)
class Counts:
    nodes: int
    edges: int
    features: int
    classes: int
    split_sizes: tuple[int, int, int]
    is_multilabel: bool = False

    @property
    def targets(self) -> int:
        return sum(self.split_sizes)


@dataclass(frozen=True)
class KnownDataset:
    layout: str
    files: Mapping[str, str]  # Each file's URL, by the name that it is saved under.
    counts: Counts  # For planning before the download. Some are approximate.
    zip_bytes: int = 0  # For planning too, and given only if large. A download asks the server.
    has_packed_arrays: bool = False  # Likewise: its edges and its features are each one stream.


def _zip(layout: str, folder_url: str, name: str, counts: Counts, **planning: Any) -> KnownDataset:
    return KnownDataset(layout, {f"{name}.zip": f"{folder_url}/{name}.zip"}, counts, **planning)


def _planetoid(name: str, counts: Counts) -> KnownDataset:
    names = (f"ind.{name}.{ending}" for ending in PLANETOID_ENDINGS)
    return KnownDataset("Planetoid", {file: f"{PLANETOID_URL}/{file}" for file in names}, counts)


KNOWN_DATASETS = {
    "ogbn-arxiv": _zip(
        "OGB", OGB_URL, "arxiv", Counts(169_343, 1_166_243, 128, 40, (90_941, 29_799, 48_603))
    ),
    "ogbn-products": _zip(
        "OGB",
        OGB_URL,
        "products",
        Counts(2_449_029, 61_859_140, 100, 47, (196_615, 39_323, 2_213_091)),
    ),
    "ogbn-papers100M": _zip(
        "OGB",
        OGB_URL,
        "papers100M-bin",
        Counts(111_059_956, 1_615_685_872, 128, 172, (1_207_179, 125_265, 214_338)),
        zip_bytes=60_300_000_000,
        has_packed_arrays=True,
    ),
    "flickr": _zip(
        "GraphSAINT", DGL_URL, "flickr", Counts(89_250, 899_756, 500, 7, (44_625, 22_312, 22_313))
    ),
    "yelp": _zip(
        "GraphSAINT",
        DGL_URL,
        "yelp",
        Counts(716_847, 13_954_819, 300, 100, (537_635, 71_685, 107_527), is_multilabel=True),
    ),
    "reddit": _zip(
        "DGL", DGL_URL, "reddit", Counts(232_965, 114_615_892, 602, 41, (153_431, 23_831, 55_703))
    ),
    "reddit-graphsaint": KnownDataset(
        "GraphSAINT",
        {
            "adj_full.npz": DRIVE_URL.format("1sncK996BM5lpuDf75lDFqCiDZyErc1c2"),
            "feats.npy": DRIVE_URL.format("1ZsHaJ0ussP1W722krmEIp_8pwKAoi5b3"),
            "class_map.json": DRIVE_URL.format("1JF3Pjv9OboMNYs2aXRQGbJbc4t_nDd5u"),
            "role.json": DRIVE_URL.format("1nJIKd77lcAGU4j-kVNx_AIGEkveIKz3A"),
        },
        Counts(232_965, 23_213_838, 602, 41, (153_757, 23_296, 55_912)),
    ),
    "ppi": _zip(
        "DGL",
        DGL_URL,
        "ppi",
        Counts(56_944, 1_600_000, 50, 121, (44_906, 6_514, 5_524), is_multilabel=True),
    ),
    "cora": _planetoid("cora", Counts(2_708, 10_858, 1_433, 7, (140, 500, 1_000))),
    "citeseer": _planetoid("citeseer", Counts(3_327, 9_464, 3_703, 6, (120, 500, 1_000))),
    "pubmed": _planetoid("pubmed", Counts(19_717, 88_700, 500, 3, (60, 500, 1_000))),
}
