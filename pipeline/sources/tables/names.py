"""The names by which columns are known without a description."""

import re
import unicodedata
from collections.abc import Collection, Iterable

ID = ("id", "nodeid", "node")
SOURCE = ("source", "src", "from", "sourceid", "srcid", "fromid", "fromnodeid", "startid")
TARGET = (
    *("target", "dst", "to", "dest", "destination"),
    *("targetid", "dstid", "toid", "tonodeid", "endid"),
)
LABEL = ("label", "labels")
SPLIT = ("split",)
# One true-or-false column for each split, as PyG and DGL keep them.
MASKS = {"trainmask": "train", "valmask": "valid", "validmask": "valid", "testmask": "test"}
BY_TABLE = {
    "nodes": (*ID, *LABEL, *SPLIT),
    "features": ID,
    "labels": (*ID, *LABEL),
    "split": (*ID, *SPLIT, *MASKS),
    "edges": (*SOURCE, *TARGET),
}
# What pandas calls its index, in each of the ways that it can end up in a file.
INDEX = re.compile(r"|unnamed: ?\d+(\.\d+)?|_*(index_)?level_\d+_*|__null_dask_index__", re.I)
# A graph database's own columns: Neo4j's `personId:ID(Person)`, and Neptune's `~from`.
DATABASE_ROLE = re.compile(r".*:(ID|START_ID|END_ID)(\(.*\))?|~(id|from|to)")


def plain(name: str) -> str:
    """Without letter case, spaces, hyphens or underscores."""
    return re.sub(r"[\s_-]", "", unicodedata.normalize("NFC", name).casefold())


def role_name(name: str) -> str:
    """A column's name as the lists above spell it, without a graph database's decorations."""
    if match := DATABASE_ROLE.fullmatch(name):
        return plain(match[1] or match[3])
    return plain(re.sub(r"(?i):(string|int|long|boolean)$", "", name))


def names_columns(cells: Iterable[str], table: str, given: Collection[str] = ()) -> bool:
    """Whether a line has the names that this table's header would have."""
    known = {*BY_TABLE[table], *map(role_name, given)}
    return len(known.intersection(map(role_name, cells))) >= 1 + (table == "edges")
