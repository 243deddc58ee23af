from dataclasses import replace
from typing import Literal

from pydantic import Field, ValidationInfo, field_validator

from hopmill.columns import COUNT_NAMES, Preparation
from hopmill.settings import Settings
from pipeline.sources.base import GraphShape


class IngestSettings(Settings):
    unknown_endpoints: Literal["error", "drop"]
    undirected_edges: bool
    encode: bool
    missing_features: Literal["error", "mean"] | float
    edge_counts: bool
    random_features: int = Field(ge=1, le=4096)
    valid_share: float = Field(gt=0, lt=1)
    test_share: float = Field(ge=0, lt=1)
    seed: int = Field(ge=0, lt=2**62)

    @field_validator("missing_features", mode="before")
    @classmethod
    def _word_or_number(cls, value: str | float) -> str | float:
        try:
            if value in ("error", "mean") or abs(float(value)) < 1e38:
                return value
        except (TypeError, ValueError):
            pass
        raise ValueError("it must be error, mean or a number")

    @field_validator("test_share")
    @classmethod
    def _leaves_training_nodes(cls, test_share: float, info: ValidationInfo) -> float:
        if test_share + info.data.get("valid_share", 0) >= 1:
            raise ValueError("with valid_share it must leave some nodes to train on")
        return test_share

    def stored_shape(self, raw: GraphShape, like: Preparation | None = None) -> GraphShape:
        """With the columns that ingest takes, and those that it adds."""
        taken = len(like.columns) if like else raw.features
        counts = len(COUNT_NAMES) * self.edge_counts
        return replace(raw, features=(taken or self.random_features) + counts)
