"""What a run says of a finished ingest, whatever its source."""

from hopmill.columns import COUNT_NAMES
from hopmill.wording import counted, show, some
from pipeline.sources.synthetic import SyntheticSource
from pipeline.stages.base import Context
from pipeline.stages.ingest.settings import IngestSettings
from pipeline.stages.ingested import Ingested

CURVE_WORDS = {
    "ranked": "values replaced by their ranks, because of a long tail or outliers",
    "rescaled": "values centred and rescaled, because of their extreme size or offset",
}
# The keys of `reading` are stored, and are in --json. These are printed under another heading.
HEADINGS = {"words": "one-hot"}


def describe_ingested(stored: Ingested) -> str:
    shape, dropped = stored.shape, stored.dropped_edges
    edges = counted(shape.edges - stored.empty_keys - stored.later_edges, "edge")
    if dropped:
        edges += f" ({dropped:,} dropped for an unknown endpoint)"
    splits = ", ".join(_describe_split(stored, name) for name in ("train", "valid", "test"))
    rows = stored.timed_rows
    made = counted(rows.count, "timed row") if rows else counted(shape.features, "feature")
    nodes = counted(shape.nodes, "node")
    lines = [f"{nodes}, {edges}, {made}, {_describe_labels(stored)}; {splits}."]
    lines += [
        f"  {HEADINGS.get(key, key) + ':':<10}{text}." for key, text in stored.reading.items()
    ]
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


def _describe_labels(stored: Ingested) -> str:
    if stored.is_regression:
        text = "a number to predict"
    elif stored.classes:
        text = counted(len(stored.classes), "class", "classes")
    else:
        return "no labels"
    if count := stored.unlabelled_nodes:
        text += f", {counted(count, 'row' if stored.timed_rows else 'node')} without a label"
    return text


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
            f"none was given, so it is random, {hashed}. If the data has a time order, a "
            "random split can overstate the score, so give one in which the test nodes are the "
            "latest",
        )
    elif stored.made_split:
        add(
            "split",
            f"it has no valid nodes, so some train nodes are used for validation, chosen {hashed}",
        )
    if stored.has_random_features:
        given = "the run had none" if stored.given_features else "none were given"
        made = counted(settings.random_features, "random feature")
        add("features", f"{given}, so Hopmill made {made}, {hashed}")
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
        add("features", f"{counted(filled, 'missing value')}, {how}")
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
        values = counted(count, "value")
        add("columns", f"{clipped}: {values} far outside the range of the training nodes, clipped")
    if extra := stored.left_out_features:
        add("left out", f"{some(list(map(show, extra)))}, which the run did not have")
    if unused := context.dataset.require_source().unused:
        add("left out", some(list(map(show, unused))))
    return dict(sorted(reading.items(), key=lambda item: item[0] in ("left out", "skipped")))
