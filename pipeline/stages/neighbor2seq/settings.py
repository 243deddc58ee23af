from typing import Annotated, Literal

from pydantic import Field, field_validator

from hopmill.settings import Settings
from pipeline.stages.bundling import WhichRows

MAX_HOPS = 100
MAX_FOLDS = 100


class Neighbor2SeqSettings(Settings):
    hops: int = Field(ge=0, le=MAX_HOPS, description="How many times the operator is applied.")
    operator: Literal["walk", "symmetric", "mean"] = Field(
        description="How a hop combines neighbours: their sum (walk), their mean, or their sum "
        "with each divided by the square roots of both degrees (symmetric)."
    )
    self_loops: bool = Field(description="Whether a node counts as its own neighbour.")
    rows: WhichRows
    label_hops: Annotated[int, Field(ge=0, le=MAX_HOPS)] | Literal["auto"] = Field(
        description="Also take the training labels through so many hops. auto: as many as are "
        "affordable, up to 10."
    )
    label_folds: int = Field(
        ge=2, le=MAX_FOLDS, description="A training node gets the labels of the other folds alone."
    )
    dtype: Literal["float32", "float16"] = Field(
        description="How the bundle stores the hops. They are computed in float32 either way."
    )

    @field_validator("label_hops", mode="before")
    @classmethod
    def _auto_or_number(cls, hops: object) -> object:
        if isinstance(hops, str) and hops != "auto" and not hops.lstrip("-").isdigit():
            raise ValueError("it must be auto or a whole number")
        return hops
