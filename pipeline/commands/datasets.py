"""`pipeline datasets`: the known datasets, and all that are under the root."""

from pathlib import Path
from typing import Any

from hopmill.layout import DatasetFolder
from pipeline.catalog import KNOWN_DATASETS
from pipeline.download import is_downloaded
from pipeline.origins import read_dataset_record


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
                "features": shape.features,
                "from": known_fields["from"] if known_fields else record.origin,
                "state": f"bundles: {', '.join(bundles)}" if bundles else "ingested",
            }
    return {"datasets": found}
