"""What was fitted to an export's columns. A bundle records it, and `--like` applies it again."""

from typing import Any, Literal

from pydantic import BaseModel

ENCODE = "ingest.encode"
MISSING_FEATURES = "ingest.missing_features"
# The features that ingest adds. They come from no column, and nothing is fitted to them.
COUNT_NAMES = ("incoming_rows", "outgoing_rows")


def random_feature_names(seed: int, count: int) -> list[str]:
    """With the seed in the names, a model refuses features from another."""
    return [f"random{seed}[{column}]" for column in range(count)]


class Curve(BaseModel, frozen=True):
    """A rising map of a column's numbers: straight between its points, and flat beyond them."""

    kind: Literal["rescaled", "ranked"]
    given: list[float]
    encoded: list[float]


class Column(BaseModel, frozen=True):
    """How a column becomes a feature: it is filled, held within its limits, and then mapped."""

    name: str
    fill: float | None = None  # For a missing value. With none, that is an error.
    limits: tuple[float, float] | None = None
    curve: Curve | None = None
    # The fill that `missing_features=mean` gives, even if this export had another setting.
    mean: float | None = None
    # The fingerprint of a bundle that recorded no mean, if this one was worked out from its rows.
    mean_of_bundle: str | None = None


def unrecorded_columns(feature_names: list[str], settings: dict[str, Any]) -> list[Column]:
    """Those of a bundle from Hopmill 0.1, as far as its settings tell them."""
    counts = len(COUNT_NAMES) * settings.get("ingest.edge_counts", False)
    names = feature_names[: len(feature_names) - counts]
    if names == random_feature_names(settings.get("ingest.seed", 0), len(names)):
        return []
    missing = settings.get(MISSING_FEATURES, "error")
    fill = None if missing in ("error", "mean") else missing
    return [Column(name=name, fill=fill) for name in names]


class Preparation(BaseModel, frozen=True):
    """All that it takes to prepare another export as one bundle was prepared."""

    format_version: Literal[1] = 1
    kind: Literal["hops", "subgraphs"]
    settings: dict[str, Any]
    columns: list[Column]  # In the order of the features. Empty if the features are random.
