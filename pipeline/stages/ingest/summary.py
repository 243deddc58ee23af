"""What a run says of a finished ingest, whatever its source."""

from hopmill.columns import COUNT_NAMES
from hopmill.wording import show, some
from pipeline.sources.synthetic import SyntheticSource
from pipeline.stages.base import Context
from pipeline.stages.ingest.settings import IngestSettings
from pipeline.stages.ingested import Ingested

CURVE_WORDS = {
    "ranked": "replaced by the normal scores of their ranks, for a heavy tail or outliers",
    "rescaled": "centred and rescaled, for their offset or size",
}


def describe_ingested(stored: Ingested) -> str:
    shape, dropped, unlabelled = stored.shape, stored.dropped_edges, stored.unlabelled_nodes
    edges = f"{shape.edges - stored.empty_keys - stored.later_edges:,} edges"
    classes = "a number to predict" if stored.is_regression else f"{len(stored.classes):,} classes"
    if dropped:
        edges += f" ({dropped:,} dropped for an unknown endpoint)"
    if unlabelled:
        classes += f", {unlabelled:,} {'rows' if stored.timed_rows else 'nodes'} without a label"
    splits = ", ".join(_describe_split(stored, name) for name in ("train", "valid", "test"))
    rows = stored.timed_rows
    made = f"{rows.count:,} timed rows" if rows else f"{shape.features:,} features"
    counts = f"{shape.nodes:,} nodes, {edges}, {made}, {classes}; {splits}."
    lines = [counts, *(f"  {key + ':':<10}{text}." for key, text in stored.reading.items())]
    if names := stored.giveaways:
        lines.append(
            f"Warning: among the training nodes, the label can all but be read off "
            f"{some(list(map(show, names)))}. If a column is filled in only once the label is "
            "known, list it under `ignore` in dataset.yaml."
        )
    if rows and rows.has_early_tests:
        lines.append(
            "Warning: some valid or test rows come before the last training row, so their score "
            "is of a model that has seen their future. For a split by date, say "
            "`labels: {split: none}` in dataset.yaml."
        )
    return "\n".join(lines)


def _describe_split(stored: Ingested, name: str) -> str:
    size, labelled = getattr(stored, name), getattr(stored, f"{name}_labelled")
    return f"{size:,} {name}" + ("" if labelled in (None, size) else f" ({labelled:,} labelled)")


def with_what_was_made_up(
    stored: Ingested, settings: IngestSettings, context: Context
) -> dict[str, str]:
    """What was taken from the files, with what ingest has added for what they lack."""
    reading = dict(stored.reading)

    def add(key: str, text: str) -> None:
        reading[key] = "; ".join(filter(None, [reading.get(key), text]))

    hashed = f"by a hash of each id, with ingest.seed={settings.seed}"
    if rows := stored.timed_rows:
        if stored.made_split:
            lacking = "none was given" if stored.made_split == "all" else "it has no valid rows"
            add("split", f"{lacking}, so the latest rows are held out")
        titles = {"none": "as of" if settings.score_now else "in no split"}
        add(
            "rows",
            ", ".join(f"{titles.get(name, name)} {its}" for name, its in rows.periods.items()),
        )
        add(
            "time",
            f"the edges are from {rows.edge_period}" if rows.edge_period else "no edge has one",
        )
    elif stored.made_split == "all":
        add(
            "split",
            f"none was given, so it is random, {hashed}. A random split can flatter data that "
            "has a time order: for that, give one in which the test nodes are the latest",
        )
    elif stored.made_split:
        add("split", f"it has no valid nodes, so some train nodes became those, {hashed}")
    if stored.has_random_features:
        given = "the run had none" if stored.given_features else "none were given"
        add("features", f"{given}, so {settings.random_features} random ones, {hashed}")
    if stored.in_place and isinstance(context.dataset.source, SyntheticSource):
        add("features", "generated as they are read, and not stored")
    elif stored.in_place:
        add(
            "features",
            "read in place, so the raw files must stay. --set ingest.copy_features=true would "
            "copy them",
        )
    if filled := stored.filled_values:
        fill = settings.missing_features
        how = "filled and flagged" if fill == "flag" else f"filled with {fill}"
        add("features", f"{filled:,} missing, {how}")
    if settings.adds_plain_counts:
        add("features", f"the counts {' and '.join(COUNT_NAMES)}")
    if context.like:
        add("columns", "matched by name to the run's, with its fills and scales")
        if not rows:
            reading.setdefault("carried", "nothing, as only tables have ids")
    for kind, words in CURVE_WORDS.items():
        if names := [show(name) for name, curve in stored.curves.items() if curve == kind]:
            add("columns", f"{some(names)}: {words}")
    if count := stored.clipped_values:
        clipped = some(list(map(show, stored.clipped_features)))
        values = "1 value" if count == 1 else f"{count:,} values"
        add("columns", f"{clipped}: {values} far outside the range of the training nodes, clipped")
    if extra := stored.left_out_features:
        add("left out", f"{some(list(map(show, extra)))}, which the run did not have")
    if unused := context.dataset.require_source().unused:
        add("left out", some(list(map(show, unused))))
    return dict(sorted(reading.items(), key=lambda item: item[0] in ("left out", "skipped")))
