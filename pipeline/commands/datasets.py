"""`pipeline datasets`: the known datasets, and all that are under the root."""

from pathlib import Path
from typing import Any

from hopmill.layout import DatasetFolder
from pipeline.catalog import KNOWN_DATASETS
from pipeline.download import is_downloaded
from pipeline.engine.builds import RECORD_NAME, Build
from pipeline.origins import DatasetRecord, read_dataset_record
from pipeline.stages.ingested import Ingested


def datasets(root: Path) -> dict[str, Any]:
    found: dict[str, dict[str, Any]] = {}
    for name, known in KNOWN_DATASETS.items():
        counts = known.counts
        found[name] = {
            "nodes": counts.nodes,
            "edges": counts.edges,
            "features": counts.features,
            "from": f"{known.layout} layout",
            "state": "downloaded" if is_downloaded(name, root) else "not downloaded",
            "urls": list(known.files.values()),
        }
    for store in sorted(root.glob("*/store")):
        folder = DatasetFolder(store.parent)
        if record := read_dataset_record(folder):
            bundles = sorted(path.name for path in folder.bundles.glob("[!.]*"))
            shape, known_fields = record.shape, found.get(folder.name, {})
            found[folder.name] = known_fields | {
                "nodes": shape.nodes,
                "edges": shape.edges,
                "features": _features(store, record),
                "from": known_fields["from"] if known_fields else record.origin,
                "state": f"bundles: {', '.join(bundles)}" if bundles else "ingested",
            }
    return {"datasets": found}


def _features(store: Path, record: DatasetRecord) -> int | None:
    """As `pipeline run` reported them. The record counts only the raw files' numeric columns.

    Timed rows get their features with their hops, so until then the count is None.
    """
    opened = (Build.open(path.parent) for path in sorted(store.glob(f"*/{RECORD_NAME}")))
    builds = [build for build in opened if build and build.record.outcome]
    ingests = (b for b in builds if b.name == "ingest" and b.outcome.outputs == record.outputs)
    if (ingest := next(ingests, None)) is None:
        return record.shape.features
    if not (ingested := Ingested.of(ingest)).timed_rows:
        return ingested.shape.features
    hops = (b for b in builds if b.name == "neighbor2seq" and b.is_made_from(ingest))
    return next((build.outcome.facts.get("features") for build in hops), None)
