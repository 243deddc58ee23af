"""Hopmill's bundles and training loop, from Python. docs/python.md is the manual."""

import copy
import operator
import warnings
from collections.abc import Iterator, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from hopmill.bundle import Bundle, Manifest, Split
from hopmill.errors import InputError
from hopmill.settings import check_known, validate
from trainer import MAX_SEED
from trainer.batches import Batches
from trainer.devices import choose_device
from trainer.evaluate import node_counts, score_splits
from trainer.job import Job, scored_splits
from trainer.metrics import probability_of
from trainer.models.own import Own, OwnSettings
from trainer.resuming import train
from trainer.training_data import TrainingData
from trainer.training_data.seen import held_out

__all__ = ["HopDataset", "fit"]

Device = str | torch.device | None
Item = tuple[Tensor, ...]


class HopDataset(Dataset[Item]):
    """A split's labelled rows, as (hops, label), or as (hops, label hops, label).

    The split `all` has every row of the bundle, with the label -1 where there is none. `settings`
    are `hops`, `label_hops`, `inputs`, `loading` and `shuffle`, as for `trainer fit`. With
    `like`, it takes that dataset's settings, scaling, columns and classes instead; and `valid`
    and `test` leave out the nodes that a module trained on that dataset's bundle has seen.
    """

    def __init__(
        self,
        bundle: str | PathLike[str],
        split: Literal["train", "valid", "test", "all"] = "train",
        *,
        like: "HopDataset | None" = None,
        **settings: Any,
    ) -> None:
        check_known(split, ["train", "valid", "test", "all"], "split")
        for key in settings:
            check_known(key, ["hops", "label_hops", "inputs", "loading", "shuffle"], "setting")
        self._bundle = opened = _open(bundle)
        self._scaled_on: Manifest = opened.manifest if like is None else like._scaled_on
        self._split = split
        self._inputs: Own
        if like is None:
            self._inputs = Own(validate(OwnSettings, settings), opened.manifest, nn.Identity())
            if self._inputs.scaling or self._inputs.label_scaling:
                if not len(rows := opened.labelled_rows(Split.TRAIN)):
                    raise InputError(
                        f"{bundle} has no labelled training node to scale the inputs by. Give "
                        "like=, with the dataset that your module was trained on."
                    )
                self._inputs.fit_scaling(opened, rows)
        elif settings:
            raise InputError("Give either like=, or settings.")
        else:
            self._inputs = copy.deepcopy(like._inputs)
            self._inputs.suit(self._scaled_on, opened)
            self._bundle = opened = self._relabelled(opened)
        every = np.arange(len(opened.array("split")))
        self._rows = every if split == "all" else opened.labelled_rows(Split[split.upper()])
        # Of the bundle that the inputs were scaled on, if that is not its own.
        self._training_data: TrainingData | None = None
        is_another = opened.manifest.fingerprint != self._scaled_on.fingerprint
        if like is not None and is_another and self._scaled_on.classes:
            self._training_data = like._training_data or TrainingData.of(like._bundle, None)
            self._compare_with(self._training_data)
        self._sources: dict[torch.device, Batches] = {}
        self._gather = self._inputs.gatherer(opened)
        self.task, self.classes = opened.manifest.task, opened.manifest.classes
        self.nodes = opened.array("node_index")[self._rows]
        self.shape = self._inputs.length, self._inputs.width
        self.label_shape = self._inputs.label_hops, self._inputs.label_width

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Item:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Item]:
        """A DataLoader calls this, so that it too reads each file once a batch."""
        batch = self._gather(self._rows[list(map(operator.index, indices))])
        return list(zip(*batch.inputs, _targets(batch.labels), strict=True))

    def batches(
        self, batch_size: int, seed: int | None = None, device: Device = "cpu"
    ) -> Iterator[Item]:
        """One pass, by the trainer's own loader: shuffled if there is a seed, or else in order."""
        if batch_size < 1:
            raise InputError(f"batch_size cannot be {batch_size}. It must be at least 1.")
        _check_seed(seed or 0)
        if not len(self):
            return
        if (place := choose_device(device)) not in self._sources:
            inputs = copy.deepcopy(self._inputs).to(place)
            self._sources[place] = inputs.batches(self._bundle, self._rows)
        rng = None if seed is None else np.random.default_rng(seed)
        for batch in self._sources[place](self._rows, batch_size, rng):
            item = *batch.inputs, _targets(batch.labels)
            # In order, they may be views of the rows that are kept.
            yield item if rng else tuple(tensor.clone() for tensor in item)

    def _compare_with(self, training_data: TrainingData) -> None:
        """Warn of what has moved, and leave the seen nodes out of a held-out split."""
        comparison, notes = training_data.compare(self._bundle), list[str]()
        if self._split in ("valid", "test") and comparison.uses is not None:
            kept, notes = held_out({self._split: self._rows}, comparison.uses, self._bundle)
            self._rows = kept[self._split]
        for message in (*comparison.notes, *notes):
            warnings.warn(message.removeprefix("Warning: "), stacklevel=3)

    def _relabelled(self, bundle: Bundle) -> Bundle:
        """A new class need not stop predictions, but a score without its rows would mislead."""
        return bundle.with_classes_of(self._scaled_on, drop_unknown=self._split == "all")

    def __getstate__(self) -> dict[str, Any]:
        """For a DataLoader's workers, which open the files for themselves."""
        closed: dict[str, Any] = {
            "_bundle": (self._bundle.path, self._bundle.manifest),
            "_sources": {},
            "_gather": None,
        }
        return vars(self) | closed

    def __setstate__(self, state: dict[str, Any]) -> None:
        path, manifest = state["_bundle"]
        vars(self).update(state, _bundle=Bundle(path))
        if self._bundle.manifest.fingerprint != manifest.fingerprint:
            raise InputError(f"{path} has been rebuilt since this dataset was opened.")
        self._bundle = self._relabelled(self._bundle)
        self._gather = self._inputs.gatherer(self._bundle)


def fit(
    module: nn.Module,
    bundle: str | PathLike[str],
    *,
    seed: int = 0,
    device: Device = None,
    **settings: Any,
) -> dict[str, Any]:
    """Train `module` in place, as `trainer fit` trains its own models, and return its scores.

    It gets batches of what `HopDataset` gives with these settings, and returns logits. It is left
    on the device, in evaluation mode, with the weights of the epoch that validated best.
    """

    def build(chosen: OwnSettings, manifest: Manifest) -> Own:
        return Own(chosen, manifest, module)

    if not isinstance(module, nn.Module):
        raise InputError(f"fit takes an instance of nn.Module first, and got {module!r}.")
    _check_seed(seed)
    if not any(parameter.requires_grad for parameter in module.parameters()):
        raise InputError("The module has no parameters to train.")
    job = Job(_open(bundle), Own, settings, choose_device(device), build)
    training = train(job, seed, type(module).__name__, resume_path=None)
    model, history = training.model, training.history
    model.load_state_dict(history.best_weights)
    splits = scored_splits(job.bundle, job.settings.scored_nodes)
    threshold = history.best["threshold"]
    result: dict[str, Any] = {"metric": job.metric, "valid": None, "test": None}
    result |= score_splits(model, job.bundle, splits, job.metric, threshold) | node_counts(splits)
    if job.bundle.manifest.task != "multiclass":
        result["threshold"] = probability_of(threshold)
    return result | {"best_epoch": history.best_epoch + 1, "history": history.epochs}


def _check_seed(seed: int) -> None:
    if not 0 <= seed <= MAX_SEED:
        raise InputError(f"seed cannot be {seed}. It must be from 0 to {MAX_SEED}.")


def _open(path: str | PathLike[str]) -> Bundle:
    bundle = Bundle(Path(path).absolute())
    if bundle.manifest.kind != "hops":
        raise InputError(f"{path} is a {bundle.manifest.kind} bundle, and a hops bundle is needed.")
    bundle.verify()
    return bundle


def _targets(labels: Tensor) -> Tensor:
    """In the types that torch's losses take."""
    return labels.to(torch.float32 if labels.ndim == 2 else torch.int64)
