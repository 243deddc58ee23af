"""Checks each file of a store and of a bundle, and has the next run rebuild what is damaged."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from hopmill.bundle import MANIFEST_NAME, NewerBundleError, read_manifest
from hopmill.errors import InputError
from hopmill.files import if_writable, write_text
from hopmill.progress import progress
from pipeline.engine.builds import GROUP_METADATA, METADATA_NAME, WritableBuild
from pipeline.engine.published import recheck


@dataclass(frozen=True)
class Problem:
    path: Path
    kind: Literal["damaged", "missing", "stale", "wrong"]
    detail: str = ""

    @classmethod
    def of(cls, path: Path, detail: str = "") -> "Problem":
        return cls(path, "damaged" if path.exists() else "missing", detail)


def check_build(build: WritableBuild, workers: int, can_rebuild: bool) -> Iterator[Problem]:
    """Metadata is written again at once. A unit with a bad chunk loses its receipt."""
    expected = {build.path / METADATA_NAME: GROUP_METADATA}
    for name, layout in build.record.arrays.items():
        dimensions = build.record.dimensions.get(name, [])
        expected[build.path / name / METADATA_NAME] = layout.zarr_metadata(dimensions)
    for path, content in expected.items():
        if not path.exists() or path.read_bytes() != content.encode():
            problem = Problem.of(path)
            with if_writable():
                write_text(path, content)
                problem = replace(problem, detail="It has been written again.")
            yield problem

    lost = [unit for unit in build.record.units if unit not in build.receipts]
    lost += [path.stem for path in build.receipt_files() if path.stem not in build.receipts]
    yield from (Problem.of(build.receipt_path(unit)) for unit in dict.fromkeys(lost))

    def is_intact(key: str) -> bool:
        name, _, chunk = key.partition("/")
        array = build.array(name)
        may_be_lost = build.record.has_scratch_elsewhere and name not in build.record.results
        return (may_be_lost and not array.locate(chunk).exists()) or array.is_intact(chunk)

    keys = [key for receipt in build.receipts.values() for key in receipt.chunks]
    keys = [key for key in keys if key.partition("/")[0] not in build.record.freed]
    bad = []
    title = f"checking {build.path.name}"
    with progress(title, len(keys), "chunks") as advance, ThreadPoolExecutor(workers) as pool:
        for key, is_whole in zip(keys, pool.map(is_intact, keys), strict=True):
            if not is_whole:
                bad.append(build.path / key)
            advance(1)
    yield from map(Problem.of, bad)
    if not can_rebuild:  # To revoke would leave it unfinished for good, and unusable.
        return
    if bad or lost:
        with if_writable():
            build.revoke_writers(bad)
            build.revoke(lost)
    elif build.record.outcome and not build.record.finished:
        yield Problem(build.path, "stale", "Its repair has not been run.")


def check_bundle(path: Path) -> Iterator[Problem]:
    try:
        manifest = read_manifest(path / MANIFEST_NAME)
    except NewerBundleError:
        raise
    except InputError:
        yield Problem.of(path / MANIFEST_NAME)
        return
    yield from (Problem.of(path / name) for name in recheck(path, manifest, every_file=True))
