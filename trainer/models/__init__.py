"""The models that `trainer fit --model` can name."""

from trainer.models.attn import Attn
from trainer.models.base import Model
from trainer.models.conv import Conv

MODELS: dict[str, type[Model]] = {
    "conv": Conv,
    "attn": Attn,
}
