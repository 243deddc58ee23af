"""The models that `--model` can name."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from hopmill.bundle import Manifest
from trainer.data.hop_inputs import HopInputs, LastHopInputs
from trainer.data.inputs import Inputs
from trainer.data.subgraph_inputs import SubgraphInputs
from trainer.models.attn import Attn, AttnSettings
from trainer.models.conv import Conv, ConvSettings
from trainer.models.encoder import LayeredSettings
from trainer.models.gamlp import Gamlp
from trainer.models.mlp import Mlp, MlpSettings
from trainer.models.seignn import Seignn, SeignnSettings
from trainer.models.sgc import Sgc, SgcSettings
from trainer.models.sign import Sign
from trainer.settings import ModelSettings
from trainer.training.learner import Learner
from trainer.training.torch_learner import TorchLearner


class Model(NamedTuple):
    """Its settings, what it reads, and how it learns."""

    settings_type: type[ModelSettings]
    inputs_type: type[Inputs]
    learner_type: Callable[[Any, Inputs, int], Learner]

    def new_learner(self, settings: ModelSettings, manifest: Manifest, seed: int) -> Learner:
        """Untrained, on the CPU, and sized for the bundle that `manifest` describes."""
        return self.learner_type(settings, self.inputs_type(settings, manifest), seed)


MODELS = {
    "conv": Model(ConvSettings, HopInputs, partial(TorchLearner, Conv)),
    "attn": Model(AttnSettings, HopInputs, partial(TorchLearner, Attn)),
    "mlp": Model(MlpSettings, HopInputs, partial(TorchLearner, Mlp)),
    "sgc": Model(SgcSettings, LastHopInputs, partial(TorchLearner, Sgc)),
    "sign": Model(LayeredSettings, HopInputs, partial(TorchLearner, Sign)),
    "gamlp": Model(LayeredSettings, HopInputs, partial(TorchLearner, Gamlp)),
    "seignn": Model(SeignnSettings, SubgraphInputs, partial(TorchLearner, Seignn)),
}
# By kind of bundle. A dataset that has both gets the first.
DEFAULT_MODELS = {"hops": "conv", "subgraphs": "seignn"}
