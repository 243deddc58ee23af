"""The inputs of every model that reads a hops bundle."""

from collections.abc import Iterable, Iterator, Sequence
from typing import ClassVar, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from hopmill.bundle import Bundle, Manifest
from hopmill.errors import InputError
from hopmill.limits import available_memory_bytes, core_limit
from hopmill.wording import show, some
from trainer.data.batches import Batch, Prepare, Tensors, prefetch
from trainer.data.hop_files import HopFiles, block_batches
from trainer.data.inputs import Inputs, InputShape
from trainer.data.masks import Masks
from trainer.data.matching import missing_from
from trainer.data.rows import Rows, even_batches
from trainer.data.scaling import HopScaling, Moments, means_and_log_mass
from trainer.devices import should_keep
from trainer.settings import ModelSettings

CACHED_SHARE_OF_MEMORY = 0.75  # Files that need more than this would evict one another's pages.
MAX_THREADS = 4
LABEL_HOPS = "neighbor2seq.label_hops"
FIT_BATCH_BYTES = 1 << 22
UPLOAD_BYTES = 1 << 23


class HopSettings(ModelSettings):
    ONLY_LAST_HOP: ClassVar[bool] = False  # Of the features. Any label hops are still read.
    # The largest input that is not scaled. LayerNorm squares it, which must not overflow.
    RAW_LIMIT: ClassVar[float] = 1e17

    hops: int | None = Field(
        None, ge=0, description="Use only hops 0 to this one. Default: all the hops in the bundle."
    )
    label_hops: int | None = Field(
        None,
        ge=0,
        description="Use only label hops 1 to this one. If unset, all in the bundle are used, "
        "except that a single network ignores those from neighbor2seq.label_hops=auto.",
    )
    inputs: Literal["scaled", "raw"] = Field(
        "scaled",
        description="`scaled` gives the model each hop as standardised means, with the log of "
        "its mass. `raw` gives it the hops as they are stored.",
    )
    shuffle: Literal["auto", "rows", "blocks"] = Field(
        "auto",
        description="Whether to shuffle single `rows`, or `blocks` of rows, which is faster "
        "for a bundle larger than memory. `auto` chooses by the bundle's size.",
    )


class HopInputs(Inputs):
    """A batch's tensors are the hops and, if it reads any, the label hops."""

    bundle_kind = "hops"
    pipeline_settings = ("csr.direction", "neighbor2seq.operator", "neighbor2seq.self_loops")

    # Whether it can do without label hops, as it must on a graph that no training label reaches.
    labels_are_optional: ClassVar[bool] = False

    def __init__(self, settings: HopSettings, manifest: Manifest) -> None:
        super().__init__(settings, manifest)
        last = _count(settings.hops, "hops", manifest)
        self.hops = range(last if settings.ONLY_LAST_HOP else 0, last + 1)
        label_hops = _count(settings.label_hops, "label_hops", manifest)
        was_asked = settings.label_hops or manifest.settings.get(LABEL_HOPS) != "auto"
        self.stored_label_hops = label_hops = label_hops * bool(
            was_asked or self.labels_are_optional
        )
        length, width = len(self.hops), len(manifest.feature_names)
        # Those before the log of the weight. A regression has a mean and a flag.
        label_columns = 2 if manifest.is_regression else len(manifest.classes)
        self.scaling = self.label_scaling = None
        if settings.inputs == "scaled":
            self.scaling = HopScaling(length, width, manifest.binary_features, Masks.of(manifest))
            width = self.scaling.mean.shape[-1]
        if label_hops:
            self.label_scaling = HopScaling(label_hops, label_columns, are_shares=True)
        self.shape = InputShape(width, length, label_hops, label_columns + 1)
        self.needs_fitting = any(self.children())  # Each of those holds statistics.

    @property
    def label_spans(self) -> Sequence[range]:
        """The label hops that each slice of its second tensor stands for."""
        return [range(hop, hop + 1) for hop in range(1, self.stored_label_hops + 1)]

    @property
    def hop_names(self) -> Sequence[str]:
        labels = (
            f"label hops 1 to {span[-1]}" if len(span) > 1 else f"label hop {span[0]}"
            for span in self.label_spans
        )
        return [*(f"hop {hop}" for hop in self.hops), *labels]

    def label_shares(self, label_hops: Tensor) -> Tensor:
        """From a batch's second tensor, each class's share or a regression's mean label."""
        return label_hops[..., :1] if self.label_units is not None else label_hops[..., :-1]

    def is_reached(self, label_hops: Tensor) -> Tensor:
        """From the same, whether any label reaches each row at each hop."""
        if self.label_units is not None:
            return label_hops[..., 1] < 0.5  # Its flag.
        return label_hops[..., :-1].any(dim=-1)

    def _fit_scaling(self, bundle: Bundle, train_rows: Rows) -> None:
        if self.scaling is None and self.label_scaling is None:
            return
        has_masks = self.scaling is not None and self.scaling.masks is not None
        files, moments = self._files(bundle), (Moments(skips_nan=has_masks), Moments())
        loader = HopLoader(files, self._unscaled, self.settings)
        for batch in loader(train_rows, max(FIT_BATCH_BYTES // files.row_bytes, 1)):
            for running, values in zip(moments, batch.tensors, strict=False):
                running.add(values)
        if self.scaling is not None:
            self.scaling.measure(moments[0], bundle, train_rows, self.hops)
        if self.label_scaling is not None:
            self.label_scaling.fit(moments[1])

    def loader(self, bundle: Bundle, reused: Rows | None = None) -> "HopLoader":
        return HopLoader(
            self._files(bundle), self._scaled, self.settings, reused, self.shape.values
        )

    def _differences(self, offered: Manifest) -> list[str]:
        if differences := super()._differences(offered):
            return differences
        needed = self.stored_label_hops * (not self.labels_are_optional)
        for key, count in (("hops", self.hops[-1]), ("label_hops", needed)):
            if (stored := getattr(offered, key)) < count:
                differences.append(f"neighbor2seq.{key} is {stored}, and the model reads {count}")
        new = [*map(show, missing_from(self.trained_on.classes, offered.classes))]
        if new and needed:
            differences.append(f"its label hops have classes that the model has not: {some(new)}")
        return differences

    def _files(self, bundle: Bundle) -> HopFiles:
        label_hops = min(self.stored_label_hops, bundle.manifest.label_hops)
        return HopFiles(bundle, self.hops, label_hops, self.device)

    def _scaled(self, *stored: Tensor) -> Tensors:
        pairs = zip((self.scaling, self.label_scaling), self._unscaled(*stored), strict=False)
        return tuple(x if scaling is None else scaling.standardise_(x) for scaling, x in pairs)

    def _unscaled(self, hops: Tensor, mass: Tensor, *labels: Tensor) -> Tensors:
        """A batch's tensors before they are standardised."""
        features = self._features(hops, mass)
        if not labels:
            return (features,)
        if self.label_units is not None:
            return features, self.label_units.of_label_hops(*labels)
        sums = self._in_class_order(labels[0])
        return features, means_and_log_mass(sums[..., :-1], sums[..., -1])

    def _features(self, hops: Tensor, mass: Tensor) -> Tensor:
        hops = self._in_training_order(hops)
        if self.scaling is None:
            return hops.clamp(-self.settings.RAW_LIMIT, self.settings.RAW_LIMIT).contiguous()
        return means_and_log_mass(hops, mass, self.scaling.masks)

    def _in_class_order(self, label_hops: Tensor) -> Tensor:
        if self._class_order is None:
            return label_hops
        # A class that this bundle lacks takes the added zeros. The weight stays last.
        return functional.pad(label_hops, (0, 1))[..., [*self._class_order, -2]]


class HopLoader:
    """Streams batches from the mapped files, or keeps them on the device, to the same result."""

    def __init__(
        self,
        files: HopFiles,
        prepare: Prepare,
        settings: HopSettings,
        reused: Rows | None = None,
        row_values: int = 0,
    ) -> None:
        """`reused` are the only rows that will be asked for, again and again.

        `row_values` is the size of one that has been prepared.
        """
        self._files, self._prepare, self._is_read_once = files, prepare, reused is None
        self._threads = 0 if settings.loading == "foreground" else min(core_limit(), MAX_THREADS)
        self._in_blocks = settings.shuffle == "blocks"
        if settings.shuffle == "auto" and reused is not None:
            cached_bytes = CACHED_SHARE_OF_MEMORY * available_memory_bytes()
            self._in_blocks = files.paged_bytes(reused) > cached_bytes
        order = " in shuffled blocks" if self._in_blocks else ""
        self.description = f"read from the files{order}"
        self._kept: list[Tensor] = []
        size_bytes = 0 if reused is None else 4 * len(reused) * row_values
        if reused is not None and should_keep(size_bytes, files.device, settings.loading):
            self._keep(reused)

    def __call__(
        self, rows: Rows, batch_size: int, rng: np.random.Generator | None = None
    ) -> Iterator[Batch]:
        if self._in_blocks and rng is not None:
            plans = block_batches(self._files, rows, batch_size, rng)
        else:
            plans = even_batches(rows, batch_size, rng)
        yield from (self._from_kept if self._kept else self._from_files)(plans, rng is None)

    def gather(self, rows: Rows) -> Batch:
        """The batch of any rows, in any order. Only on the CPU."""
        return self._prepared(self._files.gather(rows))

    def _prepared(self, stored: Batch) -> Batch:
        return stored._replace(tensors=self._prepare(*self._files.decode(stored.tensors)))

    def _from_files(self, plans: Iterator[Rows], is_in_order: bool) -> Iterator[Batch]:
        for batch in prefetch(plans, self._files.gather, self._files.device, self._threads):
            if self._is_read_once and is_in_order:  # Or the process would grow to the files' size.
                self._files.release()
            yield self._prepared(batch)

    def _keep(self, rows: Rows) -> None:
        """They are held as the model reads them, so that scaling too is done only once."""
        files, device = self._files, self._files.device
        self.description = "kept in memory" if device.type == "cpu" else "kept on the device"
        self._places = np.argsort(rows)  # They are held in the order given.
        self._sorted_rows = rows[self._places]
        plans = even_batches(self._sorted_rows, max(UPLOAD_BYTES // files.row_bytes, 1))
        for batch in self._from_files(plans, is_in_order=True):
            pieces, places = (*batch.tensors, batch.labels), self._places_of(batch.rows)
            self._kept = self._kept or [p.new_empty(len(rows), *p.shape[1:]) for p in pieces]
            for whole, piece in zip(self._kept, pieces, strict=True):
                whole.index_copy_(0, torch.from_numpy(places).to(device), piece)

    def _from_kept(self, planned: Iterator[Rows], is_in_order: bool) -> Iterator[Batch]:
        plans = list(planned)
        places, sizes = np.concatenate([*map(self._places_of, plans)]), [*map(len, plans)]
        batches: Iterable[Sequence[Tensor]]
        if is_in_order and (np.diff(places) == 1).all():  # So a split is scored without a copy.
            stretch = slice(places[0], places[-1] + 1)
            batches = zip(*(whole[stretch].split(sizes) for whole in self._kept), strict=True)
        else:  # One copy of the places an epoch, as each would wait for the device.
            by_batch = torch.from_numpy(places).to(self._files.device).split(sizes)
            batches = ([whole.index_select(0, at) for whole in self._kept] for at in by_batch)
        for plan, (*tensors, labels) in zip(plans, batches, strict=True):
            yield Batch(plan, tuple(tensors), labels)

    def _places_of(self, rows: Rows) -> Rows:
        return self._places[self._sorted_rows.searchsorted(rows)]


def _count(asked: int | None, key: str, manifest: Manifest) -> int:
    stored: int = getattr(manifest, key)
    if asked is not None and asked > stored:
        raise InputError(
            f"{key} is {asked}, and the bundle holds only {stored}. Lower it, choose another "
            f"--variant, or make one by `pipeline run` with --set neighbor2seq.{key}={asked}."
        )
    return stored if asked is None else asked
