from typing import Literal

from pydantic import Field, ValidationInfo, field_validator

from hopmill.history import AS_OF, SCORE_NOW, TIMED_ROWS
from hopmill.settings import Settings

AFTER_THE_LAST_EDGE = "latest"
# An identity lists these only where they are set, so that stores from before them stay valid.
OF_TIME = {TIMED_ROWS: False, AS_OF: AFTER_THE_LAST_EDGE, SCORE_NOW: False}
NUMBERS_ONLY = "ingest.numbers_only"
OF_TABLES = (
    NUMBERS_ONLY,
    "ingest.category_features",
    "ingest.text_features",
)  # Of no other layout.


class IngestSettings(Settings):
    unknown_endpoints: Literal["error", "drop"] = Field(
        description="For an edge whose end is not a node: stop, or leave it out and count it."
    )
    undirected_edges: bool = Field(
        description="Each stored edge stands for both directions, whatever csr.direction is."
    )
    encode: bool = Field(
        description="Rank or rescale the feature columns that need it. True for your own tables."
    )
    missing_features: Literal["error", "mean", "flag"] | float = Field(
        description="For a missing value: error; the column's mean over the training nodes; flag, "
        "which is that mean and a feature that says so; or a number to put there."
    )
    numbers_only: bool = Field(
        description="Leave out categories, text and dates, and take no statistics of the edges."
    )
    category_features: int = Field(ge=2, le=4096, description="The most for a column of those.")
    text_features: int = Field(ge=2, le=16384, description="The most for a column of text.")
    edge_counts: bool | Literal["auto"] = Field(
        description="Each node's counts of incoming and outgoing rows, before repeats merge. auto: "
        "an encoded table's edge list gives them as a relation does. true: add them as they are."
    )
    copy_features: bool = Field(
        description="Copy the features into the store however large they are, so that the raw "
        "files can be deleted."
    )
    random_features: int = Field(ge=1, le=4096, description="How many, if the data has none.")
    valid_share: float = Field(gt=0, lt=1, description="Of the nodes, if the data has no split.")
    test_share: float = Field(ge=0, lt=1, description="Of the nodes, if the data has no split.")
    seed: int = Field(ge=0, lt=2**62, description="Of those random features, and of that split.")
    timed_rows: bool = Field(
        description="A row is a node at a time. It is true where the labels have `time`, and with "
        "--like a run whose labels had."
    )
    as_of: str = Field(
        description="Leave out the edges at or after this time. Timed rows with no labels are made "
        "as of it. latest: just after the last edge."
    )
    score_now: bool = Field(
        description="With --like a run of timed rows: pass over the labels, and make one row for "
        "every node, as of ingest.as_of."
    )

    @field_validator("as_of", mode="before")
    @classmethod
    def _as_text(cls, time: object) -> str:
        return str(time).strip()  # YAML may have read it as a date or a number.

    @property
    def adds_plain_counts(self) -> bool:
        return self.edge_counts is True

    @field_validator("missing_features", mode="before")
    @classmethod
    def _word_or_number(cls, value: str | float) -> str | float:
        try:
            if value in ("error", "mean", "flag") or abs(float(value)) < 1e38:
                return value
        except (TypeError, ValueError):
            pass
        raise ValueError("it must be error, mean, flag or a number")

    @field_validator("test_share")
    @classmethod
    def _leaves_training_nodes(cls, test_share: float, info: ValidationInfo) -> float:
        if test_share + info.data.get("valid_share", 0) >= 1:
            raise ValueError("with valid_share it must leave some nodes to train on")
        return test_share
