"""A model, its settings and a bundle, checked against one another before any training."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from hopmill.bundle import Bundle, Manifest, Split
from hopmill.errors import InputError
from hopmill.settings import validate
from trainer.batches import Rows, fixed_sample
from trainer.devices import explaining_memory
from trainer.metrics import METRICS
from trainer.models.base import Model
from trainer.models.hop_model import HopModel
from trainer.self_training import unlabelled_rows


def scorable_rows(bundle: Bundle, split: Split, most: int | None) -> Rows:
    """The split's labelled rows, or a fixed sample. None if they cannot define the metric."""
    return if_scorable(bundle, fixed_sample(bundle.labelled_rows(split), most))


def if_scorable(bundle: Bundle, rows: Rows) -> Rows:
    """These labelled rows, or none of them if they hold only one of two classes."""
    if bundle.manifest.task == "binary" and bundle.array("labels")[rows].sum() in (0, len(rows)):
        return rows[:0]
    return rows


def scored_splits(bundle: Bundle, most: int | None) -> dict[str, Rows]:
    return {s.name.lower(): scorable_rows(bundle, s, most) for s in (Split.VALID, Split.TEST)}


def batched_together(bundle: Bundle, most: int | None) -> dict[str, Rows]:
    """For a model whose rows interact: the rows that each split's batches are drawn from.

    `evaluate` and `predict` share them, and so agree. The test group has the unlabelled test rows
    too, so that no test label changes a prediction by being there. Only a sample cannot.
    """
    test = np.flatnonzero(bundle.array("split") == Split.TEST)
    if most is not None and len(test) > most:
        test = fixed_sample(bundle.labelled_rows(Split.TEST), most)
    return {"valid": fixed_sample(bundle.labelled_rows(Split.VALID), most), "test": test}


class Job:
    """It knows the rows that it trains and validates on, and no test row."""

    def __init__(
        self,
        bundle: Bundle,
        model_type: type[Model],
        given: Mapping[str, Any],
        device: torch.device,
        build: Callable[[Any, Manifest], Model] | None = None,
    ) -> None:
        self.bundle, self.model_type, self.device = bundle, model_type, device
        self._build = build or model_type
        settings = validate(model_type.settings_type, given)
        self.train_rows = _training_rows(bundle)
        self.valid_rows = scorable_rows(bundle, Split.VALID, settings.scored_nodes)
        if not len(self.valid_rows) and len(scorable_rows(bundle, Split.VALID, None)):
            raise InputError(
                "The sample of validation nodes has only one class. Raise scored_nodes."
            )
        if not len(self.valid_rows):
            raise InputError(
                f"{bundle.path} has no labelled validation nodes, or they are all of one class "
                "out of two. They are needed to choose the model: change the split or, if the "
                "pipeline made it, ingest.seed or ingest.valid_share."
            )
        task = bundle.manifest.task
        self.metric = settings.metric or METRICS[task][0]
        if self.metric not in METRICS[task]:
            raise InputError(
                f"metric cannot be {self.metric} for {task} labels. "
                f"Choose from: {', '.join(METRICS[task])}."
            )
        if task == "multiclass" and settings.threshold != "validation":
            raise InputError("threshold is for two classes, or for several labels a node.")
        settings = settings.model_copy(update={"metric": self.metric})
        self.settings = settings.adapted(len(self.train_rows))
        with explaining_memory(device, model_type.memory_advice(self.settings, device)):
            model = self._build(self.settings, bundle.manifest)  # Refuses what the bundle lacks.
        self.label_hops = model.label_hops if isinstance(model, HopModel) else 0
        self.self_training = model.settings.self_training if isinstance(model, HopModel) else 0
        if self.self_training:
            self.unlabelled_rows = unlabelled_rows(bundle, len(self.train_rows))

    def new_model(self, seed: int) -> Model:
        torch.manual_seed(seed)
        model = self._build(self.settings, self.bundle.manifest).to(self.device)
        model.fit_scaling(self.bundle.for_training(), self.train_rows)
        return model


def _training_rows(bundle: Bundle) -> Rows:
    if not bundle.manifest.classes:
        raise InputError(
            f"{bundle.path} has no labels. Name their column `label`, or give its name in "
            "dataset.yaml, and repeat `pipeline run`."
        )
    rows = bundle.for_training().labelled_rows(Split.TRAIN)
    if not len(rows):
        raise InputError(
            f"{bundle.path} has no labelled training node. Label more nodes, or change the split."
        )
    labels = bundle.for_training().array("labels")
    if labels.ndim == 1 and np.ptp(labels[rows]) == 0:
        raise InputError(
            f"The training nodes in {bundle.path} are all of one class. Note that a label "
            "of -1 means no label."
        )
    return rows
