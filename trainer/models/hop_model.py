"""What every model of a hops bundle does with its inputs, before its own layers."""

from collections.abc import Callable
from typing import ClassVar, Literal, Self

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from hopmill.bundle import Bundle, Manifest
from hopmill.errors import InputError
from hopmill.wording import show, some
from trainer.batches import Batch, Batches, Inputs, Rows, fixed_sample
from trainer.batches.hop_files import HopFiles
from trainer.batches.hops import Shuffle, hop_batches
from trainer.config import MAX_HIDDEN, Range, SearchSpace, TrainSettings, around, dropout_for
from trainer.models.base import Model
from trainer.models.dropout import Dropout
from trainer.models.scaling import (
    EXACT_ERROR,
    NODE_SAMPLE_SIZE,
    ROUNDING_ERRORS,
    HopScaling,
    Moments,
    means_and_log_mass,
    sparse_sizes,
)

FIT_BATCH_BYTES = 1 << 22


class HopSettings(TrainSettings):
    hops: int | None = Field(default=None, ge=0)
    label_hops: int | None = Field(default=None, ge=0)
    inputs: Literal["scaled", "raw"] = "scaled"
    input_dropout: float = Field(default=0.0, ge=0, lt=1)
    self_training: float = Field(default=0.0, ge=0)
    shuffle: Shuffle = "auto"

    def adapted(self, num_train: int) -> Self:
        # Counts of walks are far past float16's range.
        is_raw = self.inputs == "raw" and self.precision == "auto"
        update = {"precision": "float32"} if is_raw else {}
        return super().adapted(num_train).model_copy(update=update)

    def search_space(self, manifest: Manifest) -> SearchSpace:
        space = super().search_space(manifest) | {"input_dropout": Range(0.0, 0.7)}
        for key, least in (("hops", 1), ("label_hops", 0)):
            is_read = getattr(self, key) != 0
            if is_read and (most := getattr(manifest, key)) > least:
                space[key] = Range(least, most)
        return space


class NetworkSettings(HopSettings):
    hidden: int = Field(default=128, ge=1, le=MAX_HIDDEN)
    dropout: float | None = Field(default=None, ge=0, lt=1)

    def adapted(self, num_train: int) -> Self:
        dropout = dropout_for(num_train) if self.dropout is None else self.dropout
        return super().adapted(num_train).model_copy(update={"dropout": dropout})

    def search_space(self, manifest: Manifest) -> SearchSpace:
        assert self.dropout is not None, "settings must be adapted first"
        dropout = Range(
            max(self.dropout - 0.3, 0.0), min(self.dropout + 0.2, max(self.dropout, 0.9))
        )
        return super().search_space(manifest) | {"hidden": around(self.hidden), "dropout": dropout}


class HopModel(Model):
    """Its inputs are the hops, (batch, length, width), and any label hops, (batch, hops, width)."""

    bundle_kind = "hops"
    input_settings = ("csr.direction", "neighbor2seq.operator", "neighbor2seq.self_loops")
    memory_settings: ClassVar[tuple[str, ...]] = ("batch_size", "hidden", "hops")
    # Of an input that is not scaled. LayerNorm squares it, which must not overflow.
    raw_limit: ClassVar[float] = 1e17

    def __init__(self, settings: HopSettings, manifest: Manifest) -> None:
        super().__init__(settings, manifest)
        self.settings = settings
        self.hops = self.hops_read(_count(settings.hops, "hops", manifest))
        self.label_hops = _count(settings.label_hops, "label_hops", manifest)
        self.length, self.width = len(self.hops), len(manifest.feature_names)
        self.scaling = self.label_scaling = None
        if settings.inputs == "scaled":
            self.scaling = HopScaling(self.length, self.width, manifest.binary_features)
            self.width += 1
        self.label_width = len(manifest.classes) + 1
        if self.label_hops:
            self.label_scaling = HopScaling(self.label_hops, len(manifest.classes), are_shares=True)
        self._class_order: list[int] | None = None
        self.input_dropout = Dropout(settings.input_dropout)

    def hops_read(self, last: int) -> range:
        return range(last + 1)

    def attention(self, *inputs: Tensor) -> Tensor | None:
        """The weight that each node gives each hop, (batch, length), if the model has one."""
        return None

    def batches(self, bundle: Bundle, reused: Rows | None = None) -> Batches:
        files, settings = self._files(bundle), self.settings
        return hop_batches(
            files, self.prepare, self.device, reused, settings.loading, settings.shuffle
        )

    def gatherer(self, bundle: Bundle) -> Callable[[Rows], Batch]:
        """A function from any rows, in any order, to their batch. For a model on the CPU."""
        files = self._files(bundle)

        def gather(rows: Rows) -> Batch:
            batch = files.gather(rows)
            return batch._replace(inputs=self.prepare(*files.decode(batch.inputs)))

        return gather

    def fit_scaling(self, bundle: Bundle, train_rows: Rows) -> None:
        scalings, files = (self.scaling, self.label_scaling), self._files(bundle)
        if scalings == (None, None):
            return
        moments = Moments(), Moments()
        batches = hop_batches(files, self._unscaled, self.device, loading=self.settings.loading)
        for batch in batches(train_rows, max(FIT_BATCH_BYTES // files.row_bytes, 1)):
            for own, values in zip(moments, batch.inputs, strict=False):
                own.add(values)
        if self.scaling is not None:
            error = ROUNDING_ERRORS[bundle.array("hop_0").dtype.name]
            errors = torch.tensor(
                [[error if hop else EXACT_ERROR] * self.width for hop in self.hops]
            )
            errors[:, -1] = ROUNDING_ERRORS["float32"]  # The mass is always stored so.
            sample = bundle.feature_batches(fixed_sample(train_rows, NODE_SAMPLE_SIZE))
            self.scaling.fit(moments[0], errors, sparse_sizes(sample))
        if self.label_scaling is not None:
            self.label_scaling.fit(moments[1])

    def prepare(self, *stored: Tensor) -> Inputs:
        pairs = zip((self.scaling, self.label_scaling), self._unscaled(*stored), strict=False)
        return tuple(x if scaling is None else scaling.standardise_(x) for scaling, x in pairs)

    def input_differences(self, trained_on: Manifest, offered: Manifest) -> list[str]:
        if differences := super().input_differences(trained_on, offered):
            return differences
        for key, count in (("hops", self.hops[-1]), ("label_hops", self.label_hops)):
            if (stored := getattr(offered, key)) < count:
                differences.append(f"neighbor2seq.{key} is {stored}, and the model reads {count}")
        known = set(map(str, trained_on.classes))
        if self.label_hops and (
            new := [show(n) for n in map(str, offered.classes) if n not in known]
        ):
            differences.append(f"its label hops have classes that the model has not: {some(new)}")
        return differences

    def suit(self, trained_on: Manifest, bundle: Bundle) -> None:
        super().suit(trained_on, bundle)
        places = {str(name): place for place, name in enumerate(bundle.manifest.classes)}
        is_same = bundle.manifest.classes == trained_on.classes
        self._class_order = (
            None if is_same else [places.get(str(n), -1) for n in trained_on.classes]
        )

    def _label_shares(self, label_hops: Tensor) -> Tensor:
        by_class, total = label_hops[..., :-1], label_hops[..., -1]
        if self._class_order is not None:  # A class that this bundle lacks takes the added zeros.
            by_class = functional.pad(by_class, (0, 1))[..., self._class_order]
        return means_and_log_mass(by_class, total)

    def _unscaled(self, hops: Tensor, mass: Tensor, *label_hops: Tensor) -> Inputs:
        hops = self.in_own_order(hops)
        if self.scaling is None:
            features = hops.clamp(-self.raw_limit, self.raw_limit).contiguous()
        else:
            features = means_and_log_mass(hops, mass)
        return features, *map(self._label_shares, label_hops)

    def _files(self, bundle: Bundle) -> HopFiles:
        return HopFiles(bundle, self.hops, self.label_hops, self.device)


def _count(asked: int | None, key: str, manifest: Manifest) -> int:
    stored: int = getattr(manifest, key)
    if asked is not None and asked > stored:
        raise InputError(
            f"{key} is {asked}, and the bundle holds only {stored}. Lower it, choose another "
            f"--variant, or make one by `pipeline run` with --set neighbor2seq.{key}={asked}."
        )
    return stored if asked is None else asked
