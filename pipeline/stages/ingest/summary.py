"""What a run says of a finished ingest, whatever its source."""

from hopmill.columns import COUNT_NAMES, Column
from hopmill.wording import show, some
from pipeline.stages.base import Context
from pipeline.stages.ingest.encoding import describe_encoding
from pipeline.stages.ingest.settings import IngestSettings
from pipeline.stages.ingested import Ingested


def describe_ingested(stored: Ingested) -> str:
    shape, dropped, unlabelled = stored.shape, stored.dropped_edges, stored.unlabelled_nodes
    splits = [
        _describe_split("train", stored.train, stored.train_labelled),
        _describe_split("valid", stored.valid, stored.valid_labelled),
        _describe_split("test", stored.test, stored.test_labelled),
    ]
    return (
        f"{shape.nodes:,} nodes, {shape.edges:,} edges"
        f"{f' ({dropped:,} dropped for an unknown endpoint)' if dropped else ''}, "
        f"{shape.features:,} features, {len(stored.classes):,} classes"
        f"{f', {unlabelled:,} nodes without a label' if unlabelled else ''}; "
        f"{', '.join(splits)}."
    ) + "".join(f"\n  {key + ':':<10}{text}." for key, text in stored.reading.items())


def _describe_split(name: str, size: int, labelled: int | None) -> str:
    return f"{size:,} {name}" + ("" if labelled in (None, size) else f" ({labelled:,} labelled)")


def with_what_was_made_up(
    stored: Ingested, settings: IngestSettings, context: Context
) -> dict[str, str]:
    """What was taken from the files, with what ingest has added for what they lack."""
    reading = dict(stored.reading)

    def add(key: str, text: str) -> None:
        reading[key] = "; ".join(filter(None, [reading.get(key), text]))

    hashed = f"by a hash of each id, with ingest.seed={settings.seed}"
    if stored.made_split == "all":
        add(
            "split",
            f"none was given, so it is random, {hashed}. A random split can flatter data that "
            "has a time order: for that, give one in which the test nodes are the latest",
        )
    elif stored.made_split:
        add("split", f"it has no valid nodes, so some train nodes became those, {hashed}")
    if not stored.columns:
        given = "the run had none" if stored.given_features else "none were given"
        add("features", f"{given}, so {settings.random_features} random ones, {hashed}")
    if stored.in_place:
        add("features", "read from the Zarr array itself, and not copied")
    if stored.filled_values:
        add(
            "features", f"{stored.filled_values:,} missing, filled with {settings.missing_features}"
        )
    if settings.edge_counts:
        add("features", f"the counts {' and '.join(COUNT_NAMES)}")
    if context.like:
        add("columns", "matched by name to the run's, with its fills and scales")
    columns = [Column(**fields) for fields in stored.columns or ()]
    for text in describe_encoding(columns, stored.clipped_features, stored.clipped_values):
        add("columns", text)
    if extra := stored.left_out_features:
        add("left out", f"{some(list(map(show, extra)))}, which the run did not have")
    if unused := context.dataset.require_source().unused:
        add("left out", some(list(map(show, unused))))
    return dict(sorted(reading.items(), key=lambda item: item[0] in ("left out", "skipped")))
