"""Hopmill's bundles and training loop, from Python. docs/python.md is the manual."""

import copy
import math
import operator
import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from hopmill.bundle import Bundle, Split
from hopmill.errors import InputError
from hopmill.settings import check_known, validate
from trainer import MAX_SEED
from trainer.data.batches import Batch, Loader
from trainer.data.hop_inputs import HopInputs
from trainer.data.inputs import InputShape
from trainer.data.rows import read_times
from trainer.devices import choose_device
from trainer.models.base import HopNetwork, HopNetworkSettings
from trainer.results.evaluate import node_counts, score_splits, scored_splits
from trainer.runs.training_data import TrainingData, held_out
from trainer.settings import Defaults
from trainer.tasks import task_of
from trainer.training.catalog import Model, Setup
from trainer.training.loop import TorchLearner
from trainer.training.state import Control

__all__ = ["HopDataset", "fit"]

LIKE_ADVICE = "Build it with `pipeline run --like` and the model's own bundle, or train on it."

Folder = str | PathLike[str]
Device = str | torch.device | None
Item = tuple[Tensor, ...]


class UserSettings(HopNetworkSettings):
    RAW_LIMIT = math.inf  # A module of the user's gets raw inputs as they are stored.
    # Label hops only if asked for, as they are one more argument to the module.
    DEFAULTS: ClassVar[Defaults] = {"label_hops": 0}

    def is_mixed_on_cpu(self) -> bool:
        """A module that was written for a CPU may well fail under autocast."""
        return False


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
                "each node and class, or for a regression one number a node, which for this batch "
                f"is {expected}."
            )
        return outputs


class HopDataset(Dataset[Item]):
    """A split's labelled rows, as (hops, label), or as (hops, label hops, label).

    The split `all` has every row of the bundle, with the label -1 where there is none. `settings`
    are `hops`, `label_hops`, `inputs`, `loading` and `shuffle`, as for `trainer fit`. With
    `like`, it takes that dataset's settings, scaling, columns and classes instead; and `valid`
    and `test` leave out the nodes that a module trained on that dataset's bundle has seen.

    A regression's label is a row of one standardised number, or of NaN where there is none.
    """

    def __init__(
        self,
        bundle: Folder,
        split: Literal["train", "valid", "test", "all"] = "train",
        *,
        like: "HopDataset | None" = None,
        **settings: Any,
    ) -> None:
        check_known(split, ["train", "valid", "test", "all"], "split")
        for key in settings:
            check_known(key, ["hops", "label_hops", "inputs", "loading", "shuffle"], "setting")
        if like is not None and settings:
            raise InputError("Give either like=, or settings.")
        opened, self._split = _open(bundle), split
        if like is None:
            self._inputs: HopInputs = _fitted_inputs(opened, settings)
        else:
            self._inputs = copy.deepcopy(like._inputs)
            self._inputs.match(opened, lambda: LIKE_ADVICE)
        trained_on, shape = self._inputs.trained_on, self._inputs.shape
        self._task = task_of(trained_on).for_model(self._inputs)
        self._attach(opened)
        every = np.arange(opened.num_rows)
        self._rows = every if split == "all" else self._bundle.labelled_rows(Split[split.upper()])
        # Of the bundle that the inputs were scaled on, if that is another one.
        self._training_data: TrainingData | None = None
        is_another = opened.manifest.fingerprint != trained_on.fingerprint
        if like is not None and is_another and self._task.num_outputs:
            self._training_data = like._training_data or TrainingData.of(like._bundle, None)
            self._compare_with(self._training_data)
        self.task, self.classes = self._task.name, self._task.classes
        self.num_outputs = self._task.num_outputs
        self.nodes = opened.array("node_index")[self._rows]
        self.times = read_times(opened).take(self._rows) if opened.manifest.is_timed else None
        self.shape = shape.length, shape.width
        self.label_shape = shape.label_hops, shape.label_width

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Item:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Item]:
        """A DataLoader calls this, so that it too reads each file once a batch."""
        batch = self._gather(self._rows[list(map(operator.index, indices))])
        return list(zip(*self._item(batch), strict=True))

    def batches(
        self, batch_size: int, seed: int | None = None, device: Device = "cpu"
    ) -> Iterator[Item]:
        """One pass, by the trainer's own loader: shuffled if there is a seed, or else in order."""
        if batch_size < 1:
            raise InputError(f"batch_size cannot be {batch_size}. It must be at least 1.")
        _check_seed(seed or 0)
        if not len(self):
            return
        if (place := choose_device(device)) not in self._loaders:
            inputs = copy.deepcopy(self._inputs).to(place)
            self._loaders[place] = inputs.loader(self._bundle, self._rows)
        rng = None if seed is None else np.random.default_rng(seed)
        for batch in self._loaders[place](self._rows, batch_size, rng):
            item = self._item(batch)
            # In order, they may be views of the rows that are kept.
            yield item if rng else tuple(tensor.clone() for tensor in item)

    def in_label_units(self, standard: Tensor) -> Tensor:
        """A regression's outputs, or its items' labels, in the label's own units, as float64."""
        if self._inputs.label_units is None:
            raise InputError(f"in_label_units is for a regression, and this task is {self.task}.")
        return self._inputs.label_units.restored(standard)

    def _item(self, batch: Batch) -> Item:
        return *batch.tensors, self._task.targets(batch.labels)

    def _attach(self, bundle: Bundle) -> None:
        # A new class need not stop predictions, but a score without its rows would mislead.
        self._bundle = self._task.relabelled(bundle, drop_unknown=self._split == "all")
        self._gather = self._inputs.loader(self._bundle).gather
        self._loaders: dict[torch.device, Loader] = {}

    def _compare_with(self, training_data: TrainingData) -> None:
        """Warn of what has moved, and leave the seen nodes out of a held-out split."""
        uses, _, notes = training_data.compare(self._bundle)
        if self._split in ("valid", "test") and uses is not None:
            kept = held_out({self._split: self._rows}, uses, self._bundle, notes.append)
            self._rows = kept[self._split]
        for note in notes:
            warnings.warn(note.removeprefix("Warning: "), stacklevel=3)

    def __getstate__(self) -> dict[str, Any]:
        """For a DataLoader's workers, which open the files for themselves."""
        closed = self._bundle.path, self._bundle.manifest.fingerprint
        return vars(self) | {"_bundle": closed, "_loaders": None, "_gather": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        path, fingerprint = state["_bundle"]
        if (bundle := Bundle(path)).manifest.fingerprint != fingerprint:
            raise InputError(f"{path} has been rebuilt since this dataset was opened.")
        vars(self).update(state)
        self._attach(bundle)


def fit(
    module: nn.Module, bundle: Folder, *, seed: int = 0, device: Device = None, **settings: Any
) -> dict[str, Any]:
    """Train `module` in place, as `trainer fit` trains its own models, and return its scores.

    It gets batches of what `HopDataset` gives with these settings, and returns logits or, for a
    regression, standardised labels. It is left on the device, in evaluation mode, with the weights
    of the epoch that validated best.
    """
    if not isinstance(module, nn.Module):
        raise InputError(f"fit takes an instance of nn.Module first, and got {module!r}.")
    _check_seed(seed)
    if not any(parameter.requires_grad for parameter in module.parameters()):
        raise InputError("The module has no parameters to train.")
    model = Model(UserSettings, HopInputs, partial(TorchLearner, partial(UserModule, module)))
    setup = Setup(model, settings, _open(bundle), choose_device(device))
    learner, history = setup.train(seed, Control(type(module).__name__))
    splits = scored_splits(setup.bundle, setup.settings.scored_nodes)
    scores = score_splits(learner, setup.bundle, splits, history.best["threshold"])
    result = {"metric": setup.metric, "valid": None, "test": None, **scores, **node_counts(splits)}
    return result | {"best_epoch": history.best_epoch + 1, "history": history.epochs}


def _check_seed(seed: int) -> None:
    if not 0 <= seed <= MAX_SEED:
        raise InputError(f"seed cannot be {seed}. It must be from 0 to {MAX_SEED}.")


def _open(path: Folder) -> Bundle:
    bundle = Bundle(Path(path).absolute())
    if bundle.manifest.kind != "hops":
        raise InputError(f"{path} is a {bundle.manifest.kind} bundle, and a hops bundle is needed.")
    bundle.verify()
    return bundle


def _fitted_inputs(bundle: Bundle, settings: dict[str, Any]) -> HopInputs:
    inputs = HopInputs(validate(UserSettings, settings), bundle.manifest)
    rows = bundle.labelled_rows(Split.TRAIN)
    if inputs.needs_fitting and not len(rows):
        raise InputError(
            f"{bundle.path} has no labelled training node to scale the inputs by. Give like=, "
            "with the dataset that your module was trained on."
        )
    inputs.fit(bundle, rows)
    return inputs
