"""From the options that `fit` and `tune` share to a bundle, a model and its settings."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hopmill.bundle import Bundle
from hopmill.errors import InputError
from hopmill.settings import check_known, parse_assignments, read_yaml
from trainer import recipes
from trainer.datasets import find_bundle, find_dataset, owner_of
from trainer.devices import choose_device
from trainer.job import Job
from trainer.metrics import METRICS
from trainer.models import DEFAULT_MODELS, MODELS


class Choice:
    """Settings are the model's defaults, then the recipe's, then --config, then --set."""

    def __init__(
        self,
        dataset: str | None,
        variant: str | None,
        bundle_path: Path | None,
        root: Path,
        model: str | None,
        recipe: str | None,
        config: Path | None,
        assignments: Sequence[str],
        device: str | None,
    ) -> None:
        self.root, self.given = root, read_yaml(config) if config else {}
        self.given |= parse_assignments(assignments)
        in_config = self.given.pop("model", None)
        if model and in_config not in (None, model):
            raise InputError(f"These are settings for {in_config}, and --model says {model}.")
        named = recipes.named(recipe)
        model = model or in_config or (next(iter(named.models)) if named else None)
        if model is not None:
            check_known(str(model), MODELS, "model")

        if bundle_path is None:
            self.folder = find_dataset(root, dataset)
            kinds = [MODELS[model].bundle_kind] if model else list(DEFAULT_MODELS)
            bundle_path = find_bundle(self.folder, kinds, variant)
        elif dataset is None and variant is None:
            self.folder = owner_of(root, bundle_path)
        else:
            raise InputError("Give either --bundle, or --dataset and --variant.")
        self.bundle = Bundle(bundle_path)
        manifest = self.bundle.manifest
        self.model: str = model or DEFAULT_MODELS[manifest.kind]
        if (kind := MODELS[self.model].bundle_kind) != manifest.kind:
            raise InputError(f"{self.model} reads a {kind} bundle, and {bundle_path} is not one.")

        self._check_names()
        used = named if recipe else recipes.default_for(manifest.known_dataset, self.model)
        self.recipe = used.name if used else None
        self._base = used.apply(self.model, self.bundle, self.folder, bool(named)) if used else {}
        self._device = choose_device(device)
        self.job()  # A mistake in the settings should not have to wait for the checksums.
        self.bundle.verify()

    def changed_settings(self, job: Job) -> dict[str, Any]:
        """Those that are not the recipe's or the defaults, and any label hops that it reads."""
        model_type = MODELS[self.model]
        usual = model_type.settings_type(**self._base).adapted(len(job.train_rows)).recorded()
        usual["metric"] = METRICS[self.bundle.manifest.task][0]
        changed = {k: value for k, value in job.settings.recorded().items() if value != usual[k]}
        return changed | ({"label_hops": job.label_hops} if job.label_hops else {})

    def _check_names(self) -> None:
        """Of settings that exist, but elsewhere."""
        for key in self.given.keys() - MODELS[self.model].settings_type.model_fields.keys():
            if key in self.bundle.manifest.settings:
                raise InputError(f"{key} is a setting of `pipeline run`, and not of the trainer.")
            if any(key in model.settings_type.model_fields for model in MODELS.values()):
                raise InputError(f"{self.model} has no setting {key}.")

    def job(self, tried: Mapping[str, Any] | None = None) -> Job:
        settings = self._base | dict(tried or {}) | self.given
        return Job(self.bundle, MODELS[self.model], settings, self._device)
