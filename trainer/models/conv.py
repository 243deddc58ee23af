"""Neighbor2Seq+Conv."""

from pydantic import Field, field_validator
from torch import Tensor, nn

from trainer.bundle import Manifest
from trainer.models.sequence import SequenceModel, SequenceSettings


class ConvSettings(SequenceSettings):
    kernel_size: int = Field(default=5, ge=1)

    @field_validator("kernel_size")
    @classmethod
    def _odd(cls, kernel_size: int) -> int:
        if kernel_size % 2 == 0:
            raise ValueError("it must be odd, to have a middle")
        return kernel_size


class NearIdentityConv(nn.Conv1d):
    """A convolution whose kernel is the identity plus GAIN times its weights, which start at zero.

    It can learn any kernel, but leaves the identity slowly. With few labels the model then stays
    close to a plain mean of the hops, which generalises better than a random start.
    """

    GAIN = 0.1

    def __init__(self, channels: int, kernel_size: int) -> None:
        super().__init__(channels, channels, kernel_size, padding=kernel_size // 2)
        for parameter in self.parameters():
            nn.init.zeros_(parameter)

    def forward(self, input: Tensor) -> Tensor:
        return input.add(super().forward(input), alpha=self.GAIN)


class Conv(SequenceModel):
    """logits = classifier(mean over l of conv(relu(conv(h)))_l), convolving along the hops."""

    settings_type = ConvSettings

    def __init__(self, settings: ConvSettings, manifest: Manifest) -> None:
        super().__init__(settings, manifest)
        hidden, kernel_size = settings.hidden, settings.kernel_size
        self.convolutions = nn.Sequential(
            NearIdentityConv(hidden, kernel_size), nn.ReLU(), NearIdentityConv(hidden, kernel_size)
        )

    def embed(self, *inputs: Tensor) -> Tensor:
        channels = self.encode(*inputs).transpose(1, 2)  # (batch, hidden, hops + 1)
        convolved: Tensor = self.convolutions(channels)
        return convolved.mean(dim=2)
