"""The models that `trainer fit --model` can name."""

from trainer.models.attn import Attn
from trainer.models.base import Model
from trainer.models.conv import Conv
from trainer.models.seignn import Seignn

MODELS: dict[str, type[Model]] = {
    "conv": Conv,
    "attn": Attn,
    "seignn": Seignn,
}
# By kind of bundle. With both, the first is taken.
DEFAULT_MODELS = {"hops": "conv", "subgraphs": "seignn"}
