"""The names by which columns are known without a description."""

import re

ID = ("id", "nodeid", "node")
SOURCE = ("source", "src", "from", "sourceid", "srcid", "fromid", "fromnodeid")
TARGET = ("target", "dst", "to", "dest", "destination", "targetid", "dstid", "toid", "tonodeid")
LABEL = ("label", "labels")
SPLIT = ("split",)
# One true-or-false column for each split, as PyG and DGL keep them.
MASKS = {"trainmask": "train", "valmask": "valid", "validmask": "valid", "testmask": "test"}
# What pandas calls its index, in each of the ways that it can end up in a file.
INDEX = re.compile(r"|unnamed:\d+(\.\d+)?|indexlevel\d+|index|level\d+|nulldaskindex")


def plain(name: str) -> str:
    """Without letter case, spaces, hyphens or underscores."""
    return re.sub(r"[\s_-]", "", name.casefold())
