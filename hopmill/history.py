"""The features of timed rows that the sweep makes, as a bundle records them."""

from typing import Literal

from pydantic import BaseModel

TIMED_ROWS = "ingest.timed_rows"
AS_OF, SCORE_NOW = "ingest.as_of", "ingest.score_now"

Statistic = Literal["count", "age", "sum", "mean", "min", "max", "last", "mask"]


class History(BaseModel, frozen=True):
    """A statistic of a node's edges before a time, or a type's mask that decays in the hops.

    A feature decays in the hops as its mask does.
    """

    statistic: Statistic
    of: str  # The relation or, for a mask, the feature that marks the type's nodes.
    direction: str | None = None  # out or in. A mask has none.
    value: str | None = None  # The relation's column.
    half_life: float | None = None  # In days, or in the times' own unit if they are numbers.
