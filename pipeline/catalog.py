"""The datasets that Hopmill knows by name."""

from dataclasses import dataclass

OGB_URL = "http://snap.stanford.edu/ogb/data/nodeproppred"


@dataclass(frozen=True)
class Counts:
    nodes: int
    edges: int
    features: int
    classes: int
    split_sizes: tuple[int, int, int]

    @property
    def targets(self) -> int:
        return sum(self.split_sizes)


@dataclass(frozen=True)
class KnownDataset:
    url: str
    counts: Counts


KNOWN_DATASETS = {
    "ogbn-arxiv": KnownDataset(
        f"{OGB_URL}/arxiv.zip",
        Counts(169_343, 1_166_243, 128, 40, (90_941, 29_799, 48_603)),
    ),
    "ogbn-products": KnownDataset(
        f"{OGB_URL}/products.zip",
        Counts(2_449_029, 61_859_140, 100, 47, (196_615, 39_323, 2_213_091)),
    ),
    "ogbn-papers100M": KnownDataset(
        f"{OGB_URL}/papers100M-bin.zip",
        Counts(111_059_956, 1_615_685_872, 128, 172, (1_207_179, 125_265, 214_338)),
    ),
}
