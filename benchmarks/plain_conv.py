"""Neighbor2Seq+Conv as the paper writes it, of stock layers, and a stock dataset to feed it."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from trainer.models.neighbor2seq import Conv, NearIdentityConv


class PlainConv(nn.Module):
    """It starts with the weights of a `Conv`, and computes the same function."""

    def __init__(self, like: Conv) -> None:
        super().__init__()
        length, width, hidden = like.encoder.weight.shape
        size = like.convolutions["0"].weight.shape[-1]
        self.linears = nn.ModuleList(nn.Linear(width, hidden) for _ in range(length))
        self.norms = nn.ModuleList(nn.LayerNorm(hidden) for _ in range(length))
        self.dropout = nn.Dropout(like.encoder.dropout.p)
        self.convolutions = nn.ModuleDict(
            {name: nn.Conv1d(hidden, hidden, size, padding=size // 2) for name in like.convolutions}
        )
        self.classifier = nn.Linear(hidden, like.classifier.out_features)

        weights = {k: v for k, v in like.state_dict().items() if not k.startswith("encoder.")}
        for hop in range(length):
            weights[f"linears.{hop}.weight"] = like.encoder.weight[hop].T
            weights[f"linears.{hop}.bias"] = like.encoder.bias[hop, 0]
            weights[f"norms.{hop}.weight"] = like.encoder.norm_gain[hop, 0]
            weights[f"norms.{hop}.bias"] = like.encoder.norm_bias[hop, 0]
        self.load_state_dict(weights)

    def forward(self, hops: Tensor) -> Tensor:
        layers = zip(self.linears, self.norms, hops.unbind(1), strict=True)
        h = torch.stack([norm(linear(hop)) for linear, norm, hop in layers], dim=1)
        h = self.dropout(h.relu()).transpose(1, 2)
        h = h.add(self.convolutions["0"](h), alpha=NearIdentityConv.GAIN).relu()
        h = h.add(self.convolutions["2"](h), alpha=NearIdentityConv.GAIN)
        return self.classifier(h.mean(dim=2))


class StockRows(Dataset):
    """These rows of a bundle's mapped files, one at a time, with their labels."""

    def __init__(self, path: Path, hops: range, rows: np.ndarray) -> None:
        # As plain arrays, since indexing a np.memmap is slower.
        names = [*(f"hop_{hop}" for hop in hops), "labels"]
        *self.hops, self.labels = (
            np.asarray(np.load(path / f"{n}.npy", mmap_mode="r")) for n in names
        )
        self.rows = rows

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.integer]:
        row = self.rows[index]
        return np.stack([hop[row] for hop in self.hops]), self.labels[row]
