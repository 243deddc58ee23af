"""From the options that `fit` and `tune` share to a bundle, a model and its settings."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hopmill.bundle import Bundle
from hopmill.errors import InputError
from hopmill.settings import check_known, parse_assignments, read_yaml
from trainer.devices import choose_device
from trainer.experiments import recipes
from trainer.experiments.datasets import check_untimed, find_bundle, find_dataset, owner_of
from trainer.tasks import task_of
from trainer.training.catalog import DEFAULT_MODELS, MODELS, Setup, default_model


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
        self.root = root
        self.given = (read_yaml(config) if config else {}) | parse_assignments(assignments)
        model = _named_model(model, self.given.pop("model", None), recipes.named(recipe))

        if bundle_path is None:
            self.folder = find_dataset(root, dataset)
            kinds = [MODELS[model].inputs_type.bundle_kind] if model else list(DEFAULT_MODELS)
            bundle_path = find_bundle(self.folder, kinds, variant)
        elif dataset is None and variant is None:
            self.folder = owner_of(root, bundle_path)
        else:
            raise InputError("Give either --bundle, or --dataset and --variant.")
        self.bundle = Bundle(bundle_path)
        manifest = self.bundle.manifest
        self.model = model or default_model(manifest)
        if (kind := MODELS[self.model].inputs_type.bundle_kind) != manifest.kind:
            check_untimed(manifest)
            raise InputError(f"{self.model} reads a {kind} bundle, and {bundle_path} is not one.")
        self._refuse_misplaced_settings()

        self.recipe, self._from_recipe = None, {}
        default = recipes.default_for(manifest.known_dataset, self.model)
        if used := recipes.named(recipe) if recipe else default:
            self.recipe = used.name
            self._from_recipe = used.apply(self.model, self.bundle, self.folder, bool(recipe))
        if not task_of(manifest).has_threshold:
            self._from_recipe.pop("threshold", None)
        self._device = choose_device(device)
        self.setup = self.setup_with({})
        self.bundle.verify()  # Last, so that a mistake need not wait for the checksums.

    def setup_with(self, tried: Mapping[str, Any]) -> Setup:
        """With a trial's settings, which go over the recipe's and under the user's."""
        settings = {**self._from_recipe, **tried, **self.given}
        return Setup(MODELS[self.model], settings, self.bundle, self._device)

    def changed_settings(self) -> dict[str, Any]:
        """Those that are not the recipe's or the defaults, and any label hops that it reads."""
        setup, metric = self.setup, task_of(self.bundle.manifest).metrics[0]
        usual = setup.model.settings_type(**self._from_recipe | {"metric": metric})
        defaults = usual.adapted(len(setup.data.train_rows)).recorded()
        changed = {k: v for k, v in setup.settings.recorded().items() if v != defaults[k]}
        if setup.input_shape.label_hops:
            changed.setdefault("label_hops", self.bundle.manifest.label_hops)
        return changed

    def _refuse_misplaced_settings(self) -> None:
        for key in self.given.keys() - MODELS[self.model].settings_type.model_fields.keys():
            if key in self.bundle.manifest.settings:
                raise InputError(f"{key} is a setting of `pipeline run`, and not of the trainer.")
            if any(key in model.settings_type.model_fields for model in MODELS.values()):
                raise InputError(f"{self.model} has no setting {key}.")


def _named_model(option: str | None, in_settings: Any, recipe: recipes.Recipe | None) -> str | None:
    """By --model, or else by the settings, or else the recipe's first."""
    if option and in_settings not in (None, option):
        raise InputError(f"These are settings for {in_settings}, and --model says {option}.")
    name = option or in_settings or (next(iter(recipe.models)) if recipe else None)
    if name is not None:
        check_known(str(name), MODELS, "model")
    return name
