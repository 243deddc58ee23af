from typing import Annotated, Literal

from pydantic import Field, field_validator

from hopmill.settings import Settings
from pipeline.sources.clock import DURATION
from pipeline.stages.bundling import WhichRows

MAX_HOPS = 100
MAX_FOLDS = 100
MAX_HALF_LIVES = 8


class Neighbor2SeqSettings(Settings):
    hops: int = Field(
        ge=0,
        le=MAX_HOPS,
        description="The number of hops: how many times the features are aggregated over "
        "neighbours.",
    )
    operator: Literal["walk", "symmetric", "mean"] = Field(
        description="How a hop combines neighbours: their sum (`walk`), their `mean`, or their sum "
        "normalised by the degrees at both ends of each edge (`symmetric`)."
    )
    self_loops: bool = Field(description="Whether a node counts as its own neighbour.")
    rows: WhichRows
    label_hops: Annotated[int, Field(ge=0, le=MAX_HOPS)] | Literal["auto"] = Field(
        description="The number of hops through which the training labels are spread, as an extra "
        "input. `auto` computes as many as are affordable, up to 10."
    )
    label_folds: int = Field(
        ge=2,
        le=MAX_FOLDS,
        description="The number of folds for the label hops. A training node sees only the "
        "other folds' labels, so it never sees its own.",
    )
    dtype: Literal["float32", "float16"] = Field(
        description="The number format of the stored hops. `float16` halves their size. They are "
        "always computed in `float32`."
    )
    half_lives: str = Field(
        description="For timed rows, the ages at which an edge's weight halves, such as 12h,7d,90d "
        "(plain numbers if the times are). `auto` chooses three from the training period."
    )

    @field_validator("half_lives", mode="before")
    @classmethod
    def _auto_or_durations(cls, given: object) -> str:
        text = ",".join(map(str, given)) if isinstance(given, list) else str(given)
        words = [word.strip() for word in text.strip("[]").split(",")]
        sizes = (match and float(match[1]) for match in map(DURATION.fullmatch, words))
        are_durations = all(size and 1e-12 < size < 1e30 for size in sizes)
        if words != ["auto"] and not (are_durations and len(words) <= MAX_HALF_LIVES):
            raise ValueError(
                f"it must be auto, or up to {MAX_HALF_LIVES} numbers above 0, each with s, min, h "
                "or d if the times are dates"
            )
        return ",".join(words)

    @field_validator("label_hops", mode="before")
    @classmethod
    def _auto_or_number(cls, hops: object) -> object:
        if isinstance(hops, str) and hops != "auto" and not hops.lstrip("-").isdigit():
            raise ValueError("it must be auto or a whole number")
        return hops
