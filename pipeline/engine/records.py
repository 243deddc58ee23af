"""The store's small JSON files. Each carries a checksum, so damage reads as absence."""

import json
from pathlib import Path
from typing import TypeVar

import xxhash
from pydantic import BaseModel

from hopmill.files import write_text

RecordT = TypeVar("RecordT", bound=BaseModel)


def fingerprint(value: object) -> str:
    """A digest of a JSON value that does not depend on the order of its keys."""
    return xxhash.xxh3_64_hexdigest(json.dumps(value, sort_keys=True).encode())


def write_record(path: Path, record: BaseModel) -> None:
    content = record.model_dump(mode="json", by_alias=True)
    write_text(path, json.dumps({"checksum": fingerprint(content), "content": content}))


def read_record(path: Path, record_type: type[RecordT]) -> RecordT | None:
    try:
        sealed = json.loads(path.read_bytes())
        if sealed["checksum"] == fingerprint(sealed["content"]):
            return record_type.model_validate(sealed["content"])
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        pass
    return None
