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


class Conv(SequenceModel):
    """logits = classifier(mean over l of conv(relu(conv(h)))_l), convolving along the hops."""

    settings_type = ConvSettings

    def __init__(self, settings: ConvSettings, manifest: Manifest) -> None:
        super().__init__(settings, manifest)
        hidden, kernel_size = settings.hidden, settings.kernel_size
        self.convolutions = nn.Sequential(
            nn.Conv1d(hidden, hidden, kernel_size, padding=kernel_size // 2),
            nn.ReLU(),
            nn.Conv1d(hidden, hidden, kernel_size, padding=kernel_size // 2),
        )

    def forward(self, hops: Tensor, mass: Tensor) -> Tensor:
        channels = self.encode(hops, mass).transpose(1, 2)  # (batch, hidden, hops + 1)
        logits: Tensor = self.classifier(self.convolutions(channels).mean(dim=2))
        return logits
