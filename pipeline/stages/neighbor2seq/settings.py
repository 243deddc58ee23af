from typing import Literal

from pydantic import Field

from hopmill.settings import Settings

MAX_HOPS = 100
MAX_FOLDS = 100


class Neighbor2SeqSettings(Settings):
    hops: int = Field(ge=0, le=MAX_HOPS)
    operator: Literal["walk", "symmetric", "mean"]
    self_loops: bool
    rows: Literal["split", "all"]
    label_hops: int = Field(ge=0, le=MAX_HOPS)
    label_folds: int = Field(ge=2, le=MAX_FOLDS)
    dtype: Literal["float32", "float16"]
