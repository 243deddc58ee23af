"""The models that `trainer fit --model` can name."""

from trainer.models.attn import Attn
from trainer.models.base import Model
from trainer.models.conv import Conv
from trainer.models.gamlp import Gamlp
from trainer.models.mlp import Mlp
from trainer.models.seignn import Seignn
from trainer.models.sgc import Sgc
from trainer.models.sign import Sign

MODELS: dict[str, type[Model]] = {
    "conv": Conv,
    "attn": Attn,
    "mlp": Mlp,
    "sgc": Sgc,
    "sign": Sign,
    "gamlp": Gamlp,
    "seignn": Seignn,
}
# By kind of bundle. With both, the first is taken.
DEFAULT_MODELS = {"hops": "conv", "subgraphs": "seignn"}
