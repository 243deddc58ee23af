"""The inputs of every model that reads a hops bundle."""

from collections.abc import Callable
from typing import Annotated, ClassVar, Literal

from pydantic import Field
from torch import Tensor
from torch.nn import functional

from hopmill.bundle import Bundle, Manifest
from hopmill.errors import InputError
from hopmill.wording import show, some
from trainer.data.batches import Tensors
from trainer.data.hop_loader import HopFiles, HopLoader, Shuffle
from trainer.data.inputs import Inputs, InputShape
from trainer.data.matching import missing_from, places_of
from trainer.data.rows import Rows
from trainer.data.scaling import HopScaling, Moments, means_and_log_mass
from trainer.settings import ModelSettings

FIT_BATCH_BYTES = 1 << 22

LabelHops = Annotated[
    int | None, Field(ge=0, description="Read label hops 1 to this one. Unset: all in the bundle.")
]


class HopSettings(ModelSettings):
    ONLY_LAST_HOP: ClassVar[bool] = False  # Of the features. Any label hops are still read.

    hops: int | None = Field(
        None, ge=0, description="Read hops 0 to this one. Unset: all in the bundle."
    )
    label_hops: LabelHops = None
    inputs: Literal["scaled", "raw"] = Field(
        "scaled", description="scaled: standardised means and the log of their mass. Or raw."
    )
    shuffle: Shuffle = Field(
        "auto", description="rows; or blocks of rows, for a bundle larger than memory; or auto."
    )


class HopInputs(Inputs):
    """A batch's tensors are the hops and, if it reads any, the label hops."""

    bundle_kind = "hops"
    pipeline_settings = ("csr.direction", "neighbor2seq.operator", "neighbor2seq.self_loops")
    # The largest input that is not scaled. LayerNorm squares it, which must not overflow.
    raw_limit: ClassVar[float] = 1e17

    def __init__(self, settings: HopSettings, manifest: Manifest) -> None:
        super().__init__(settings, manifest)
        last = _count(settings.hops, "hops", manifest)
        self._hops = range(last if settings.ONLY_LAST_HOP else 0, last + 1)
        label_hops = _count(settings.label_hops, "label_hops", manifest)
        length, width, classes = len(self._hops), len(manifest.feature_names), len(manifest.classes)
        self.scaling = self.label_scaling = None
        if settings.inputs == "scaled":
            self.scaling = HopScaling(length, width, manifest.binary_features)
            width += 1
        if label_hops:
            self.label_scaling = HopScaling(label_hops, classes, are_shares=True)
        self.shape = InputShape(width, length, label_hops, classes + 1)
        self.hop_names = [
            *(f"hop {hop}" for hop in self._hops),
            *(f"label hop {hop + 1}" for hop in range(label_hops)),
        ]
        self._class_order: list[int] | None = None  # In a bundle that has other classes.

    @property
    def needs_fitting(self) -> bool:
        return self.scaling is not None or self.label_scaling is not None

    def fit(self, bundle: Bundle, train_rows: Rows) -> None:
        if not self.needs_fitting:
            return
        files, moments = self._files(bundle), (Moments(), Moments())
        loader = HopLoader(files, self._unscaled, loading=self.settings.loading)
        for batch in loader(train_rows, max(FIT_BATCH_BYTES // files.row_bytes, 1)):
            for running, values in zip(moments, batch.tensors, strict=False):
                running.add(values)
        if self.scaling is not None:
            self.scaling.measure(moments[0], bundle, train_rows, self._hops)
        if self.label_scaling is not None:
            self.label_scaling.fit(moments[1])

    def loader(self, bundle: Bundle, reused: Rows | None = None) -> HopLoader:
        loading, shuffle = self.settings.loading, self.settings.shuffle
        return HopLoader(self._files(bundle), self._scaled, reused, loading, shuffle)

    def match(self, bundle: Bundle, advice: Callable[[], str]) -> None:
        super().match(bundle, advice)
        classes, offered = self.trained_on.classes, bundle.manifest.classes
        self._class_order = None if classes == offered else places_of(classes, offered)

    def _differences(self, offered: Manifest) -> list[str]:
        if differences := super()._differences(offered):
            return differences
        for key, count in (("hops", self._hops[-1]), ("label_hops", self.shape.label_hops)):
            if (stored := getattr(offered, key)) < count:
                differences.append(f"neighbor2seq.{key} is {stored}, and the model reads {count}")
        new = [*map(show, missing_from(self.trained_on.classes, offered.classes))]
        if new and self.shape.label_hops:
            differences.append(f"its label hops have classes that the model has not: {some(new)}")
        return differences

    def _files(self, bundle: Bundle) -> HopFiles:
        return HopFiles(bundle, self._hops, self.shape.label_hops, self.device)

    def _scaled(self, *stored: Tensor) -> Tensors:
        pairs = zip((self.scaling, self.label_scaling), self._unscaled(*stored), strict=False)
        return tuple(x if scaling is None else scaling.standardise_(x) for scaling, x in pairs)

    def _unscaled(self, hops: Tensor, mass: Tensor, *label_hops: Tensor) -> Tensors:
        """A batch's tensors before they are standardised."""
        hops = self._in_training_order(hops)
        if self.scaling is None:
            features = hops.clamp(-self.raw_limit, self.raw_limit).contiguous()
        else:
            features = means_and_log_mass(hops, mass)
        return features, *map(self._label_shares, label_hops)

    def _label_shares(self, label_hops: Tensor) -> Tensor:
        by_class, total = label_hops[..., :-1], label_hops[..., -1]
        if self._class_order is not None:  # A class that this bundle lacks takes the added zeros.
            by_class = functional.pad(by_class, (0, 1))[..., self._class_order]
        return means_and_log_mass(by_class, total)


def _count(asked: int | None, key: str, manifest: Manifest) -> int:
    stored: int = getattr(manifest, key)
    if asked is not None and asked > stored:
        raise InputError(
            f"{key} is {asked}, and the bundle holds only {stored}. Lower it, choose another "
            f"--variant, or make one by `pipeline run` with --set neighbor2seq.{key}={asked}."
        )
    return stored if asked is None else asked
