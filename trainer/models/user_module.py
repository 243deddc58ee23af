"""A module of the user's, as a network that reads hops."""

from torch import Tensor, nn

from hopmill.errors import InputError
from trainer.data.hop_inputs import LabelHops
from trainer.data.inputs import InputShape
from trainer.models.hop_network import HopNetwork, HopNetworkSettings


class UserSettings(HopNetworkSettings):
    label_hops: LabelHops = 0  # Only if asked for, as they are one more argument to the module.


class UserModule(HopNetwork):
    """outputs = module(hops), or module(hops, label hops)."""

    def __init__(
        self, module: nn.Module, settings: UserSettings, shape: InputShape, num_outputs: int
    ) -> None:
        super().__init__(settings, shape)
        self.module, self.classifier, self._num_outputs = module, nn.Identity(), num_outputs

    def embed(self, *tensors: Tensor) -> Tensor:
        # In evaluation they may be views of the rows that are kept, and the module may change them.
        hops, *label_hops = tensors if self.training else (x.clone() for x in tensors)
        outputs: Tensor = self.module(self.input_dropout(hops), *label_hops)
        if outputs.shape != (expected := (len(hops), self._num_outputs)):
            raise InputError(
                f"The module returned the shape {tuple(outputs.shape)}. It must return a logit for "
                f"each node and class, which for this batch is {expected}."
            )
        return outputs
