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
        description="What to do with an edge that names an unknown node: stop with an `error`, or "
        "`drop` it and report how many were dropped."
    )
    undirected_edges: bool = Field(
        description="Whether each edge in the files stands for both directions, whatever "
        "csr.direction is."
    )
    encode: bool = Field(
        description="Whether to rank or rescale the feature columns that need it. The default is "
        "true for your own tables."
    )
    missing_features: Literal["error", "mean", "flag"] | float = Field(
        description="What to do with a missing value: stop with an `error`, fill in the training "
        "nodes' `mean`, `flag` it (the mean, plus a feature that marks the gap), or fill in a "
        "given number."
    )
    numbers_only: bool = Field(
        description="Whether to leave out categories, text and dates, and compute no edge "
        "statistics."
    )
    category_features: int = Field(
        ge=2,
        le=4096,
        description="The maximum number of features made from one column of categories.",
    )
    text_features: int = Field(
        ge=2, le=16384, description="The maximum number of features made from one column of text."
    )
    edge_counts: bool | Literal["auto"] = Field(
        description="Whether each node's counts of incoming and outgoing edges, including "
        "duplicates, become features. `auto` adds them for your own tables, encoded like other "
        "columns. `true` adds them unencoded, for any data."
    )
    copy_features: bool = Field(
        description="Whether to copy the features into the store however large they are, so that "
        "you can delete the raw files."
    )
    random_features: int = Field(
        ge=1,
        le=4096,
        description="The number of random features to create if the data has no features.",
    )
    valid_share: float = Field(
        gt=0, lt=1, description="The fraction of nodes for validation, if the data has no split."
    )
    test_share: float = Field(
        ge=0, lt=1, description="The fraction of nodes for testing, if the data has no split."
    )
    seed: int = Field(
        ge=0,
        lt=2**62,
        description="The random seed for the split and the features that are created if the data "
        "has none.",
    )
    timed_rows: bool = Field(
        description="Whether each row is a node at a given time. It is set for you if the labels "
        "have a `time`, or if those of the --like run had one."
    )
    as_of: str = Field(
        description="Edges at or after this time are left out, and timed rows without labels are "
        "made at this time. `latest` means just after the last edge."
    )
    score_now: bool = Field(
        description="Whether to ignore the labels, and make one row for every node at the time "
        "ingest.as_of. It needs --like, with a run on timed rows."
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
