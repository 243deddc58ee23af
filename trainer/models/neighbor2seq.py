"""Neighbor2Seq+Conv and Neighbor2Seq+Attn.

Liu and Ji, "Neighbor2Seq: Deep Learning on Massive Graphs by Transforming Neighbors to Sequences".
"""

import torch
from pydantic import Field, field_validator
from torch import Tensor, nn
from torch.nn import functional

from hopmill.bundle import Manifest
from trainer.data.inputs import InputShape
from trainer.models.base import EncoderNetwork, EncoderSettings, HopEncoder
from trainer.settings import SearchSpace

IMAGE_WIDTH = 16  # Narrower ones slow the forward pass, and wider ones the weights' gradient.


class ConvSettings(EncoderSettings):
    kernel_size: int = Field(
        5,
        ge=1,
        description="The number of hops that a convolution spans in `conv`. It must be odd.",
    )

    @field_validator("kernel_size")
    @classmethod
    def _odd(cls, kernel_size: int) -> int:
        if kernel_size % 2 == 0:
            raise ValueError("it must be odd, to have a middle")
        return kernel_size

    def search_space(self, manifest: Manifest) -> SearchSpace:
        return super().search_space(manifest) | {"kernel_size": (3, 5, 7)}


class NearIdentityConv(nn.Module):
    """A convolution whose kernel is the identity plus GAIN times its weights, which start at zero.

    It can learn any kernel, but leaves the identity slowly. With few labels the model then stays
    close to a plain mean of the hops, which generalises better than a random start.
    """

    GAIN = 0.1

    def __init__(self, channels: int, kernel_size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(channels, channels, kernel_size))
        self.bias = nn.Parameter(torch.zeros(channels))

    def kernel(self) -> tuple[Tensor, Tensor]:
        """As (out, taps, in), and its bias."""
        kernel = self.GAIN * self.weight.transpose(1, 2).contiguous()
        kernel[:, kernel.shape[1] // 2].diagonal().add_(1)
        return kernel, self.GAIN * self.bias

    def mean_kernel(self, length: int) -> tuple[Tensor, Tensor]:
        """The mean of its outputs as one linear map, (out, length, in), and its bias."""
        kernel, bias = self.kernel()
        hops, taps = (torch.arange(n, device=bias.device) for n in (length, kernel.shape[1]))
        reached = hops.unsqueeze(1) - taps + len(taps) // 2  # The output that each tap adds to.
        shares = ((reached >= 0) & (reached < length)).to(kernel.dtype) / length
        return shares @ kernel, bias


def as_images(hops: Tensor) -> Tensor:
    """(batch, length, channels) as images, with a line for each hop and a pixel for each node.

    oneDNN leaves out the taps that meet a line of padding, which it does not do in a 1-D
    convolution. On AMD's CPUs it is also over twice as fast as torch's matrix product.
    """
    if spare := -len(hops) % IMAGE_WIDTH:
        hops = functional.pad(hops, (0, 0, 0, 0, 0, spare))
    lines: Tensor = hops.unflatten(0, (-1, IMAGE_WIDTH)).transpose(1, 2).contiguous()
    return lines.permute(0, 3, 1, 2)


def convolve(images: Tensor, kernel: Tensor, bias: Tensor, padding: int = 0) -> Tensor:
    """Along the hops. The kernel is (out, taps, in)."""
    filters = kernel.unsqueeze(2).permute(0, 3, 1, 2)
    return functional.conv2d(images, filters, bias, padding=(padding, 0))


class Conv(EncoderNetwork):
    """outputs = classifier(mean over l of conv(relu(conv(h)))_l), convolving along the hops.

    Nothing after the ReLU bends, so the second convolution, the mean and, in a large batch, the
    classifier are multiplied into one map before they meet the batch.
    """

    def __init__(self, settings: ConvSettings, shape: InputShape, num_outputs: int) -> None:
        super().__init__(settings, shape, num_outputs)
        self.encoder = HopEncoder(shape.length, shape.width, settings)
        self._layers = [NearIdentityConv(settings.hidden, settings.kernel_size) for _ in range(2)]
        # Checkpoints name the two by their places on either side of the ReLU.
        self.convolutions = nn.ModuleDict({"0": self._layers[0], "2": self._layers[1]})

    def pool(self, hops: Tensor) -> Tensor:
        return self._mapped(hops, *self._layers[1].mean_kernel(hops.shape[1]))

    def forward(self, *tensors: Tensor) -> Tensor:
        (batch, length, _), weight = tensors[0].shape, self.classifier.weight
        outputs, hidden = weight.shape
        if batch * (hidden - outputs) <= hidden * outputs:  # Folding would cost more than it saves.
            return super().forward(*tensors)
        kernel, bias = self._layers[1].mean_kernel(length)
        folded = (weight @ kernel.flatten(1)).view(outputs, length, hidden)
        result = self._mapped(tensors[0], folded, self.classifier(bias))
        if self.label_encoder is not None:
            result = result + functional.linear(self.encode_labels(tensors[1]), weight)
        return result

    def _mapped(self, hops: Tensor, kernel: Tensor, bias: Tensor) -> Tensor:
        """relu(conv(h)) under a linear map of all its hops, as (batch, out)."""
        images = as_images(self.encoder(self.input_dropout(hops)))
        first_kernel, first_bias = self._layers[0].kernel()
        active = convolve(images, first_kernel, first_bias, first_kernel.shape[1] // 2).relu_()
        return convolve(active, kernel, bias).permute(0, 2, 3, 1).flatten(0, 2)[: len(hops)]


class AttnSettings(EncoderSettings):
    positional: bool = Field(
        True, description="Whether `attn` adds an encoding of the hop number to each hop."
    )


class Attn(EncoderNetwork):
    """k_l = h_l + position_l; outputs = classifier(sum over l of softmax(k_l . q) k_l)."""

    positions: Tensor

    def __init__(self, settings: AttnSettings, shape: InputShape, num_outputs: int) -> None:
        super().__init__(settings, shape, num_outputs)
        self.encoder = HopEncoder(shape.length, shape.width, settings)
        positions = sinusoidal_encoding(shape.length, settings.hidden)
        self.register_buffer("positions", positions * settings.positional)
        self.query = nn.Parameter(torch.zeros(settings.hidden))  # All hops start equal.

    def pool(self, hops: Tensor) -> Tensor:
        keys = self.encoder(self.input_dropout(hops)) + self.positions
        return (self._weights(keys).unsqueeze(-1) * keys).sum(dim=1)

    def attention(self, *tensors: Tensor) -> Tensor:
        return self._weights(self.encoder(tensors[0]) + self.positions)

    def _weights(self, keys: Tensor) -> Tensor:
        # Unscaled, the softmax settles on one hop before the others have learned anything.
        return torch.softmax(keys @ (self.query * len(self.query) ** -0.5), dim=1)


def sinusoidal_encoding(length: int, width: int) -> Tensor:
    """Column 2i is sin(l / 10000^(2i / width)), and column 2i + 1 its cosine (Vaswani et al.)."""
    columns = torch.arange(width)
    angles = torch.arange(length).unsqueeze(1) / 10_000 ** (columns // 2 * 2 / width)
    return torch.where(columns % 2 == 0, angles.sin(), angles.cos())
