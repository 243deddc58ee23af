"""The papers' settings, by name. They are in recipes.yaml."""

import shlex
from functools import cache
from pathlib import Path
from typing import Any

from hopmill.bundle import Bundle
from hopmill.errors import InputError
from hopmill.layout import BUNDLE_STAGES, DatasetFolder
from hopmill.progress import say
from hopmill.settings import Settings, check_known, read_yaml
from hopmill.wording import assigned

NO_RECIPE = "none"
HOPS = "neighbor2seq.hops"


class Recipe(Settings):
    name: str
    datasets: list[str]
    expects: dict[str, Any]
    settings: dict[str, Any] = {}  # noqa: RUF012
    models: dict[str, dict[str, Any]]

    def settings_of(self, model: str) -> dict[str, Any]:
        return self.settings | self.models[model]

    def apply(
        self, model: str, bundle: Bundle, folder: DatasetFolder, was_named: bool
    ) -> dict[str, Any]:
        """The model's settings. If the user named it, it refuses a bundle unlike its paper's."""
        if model not in self.models:
            raise InputError(
                f"The recipe {self.name} is for {' and '.join(self.models)}, not {model}."
            )
        made_with, settings = bundle.manifest.settings, self.settings_of(model)
        unmet = [key for key, value in self.expects.items() if made_with[key] != value]
        if HOPS in self.expects and made_with[HOPS] >= self.expects[HOPS]:
            settings["hops"] = self.expects[HOPS]  # Further ones can simply be left unread.
            unmet = [key for key in unmet if key != HOPS]
        if not was_named:
            say(f"Using the recipe {self.name}. For the plain defaults, give --recipe {NO_RECIPE}.")
        if unmet:
            expected, found = (
                assigned({k: side[k] for k in unmet}) for side in (self.expects, made_with)
            )
            message = (
                f"The recipe {self.name} expects {', '.join(expected)}, and {bundle.path} has "
                f"{', '.join(found)}. To make its bundle beside this one, and train on that:\n"
                f"{self._commands(model, bundle, folder)}"
            )
            if was_named:
                raise InputError(message)
            say(f"{message}\nGoing on with this bundle.")
        return settings

    def _commands(self, model: str, bundle: Bundle, folder: DatasetFolder) -> str:
        manifest = bundle.manifest
        dataset = folder.name if folder.store.is_dir() else manifest.known_dataset or folder.name
        where = ["--dataset", dataset, "--root", str(folder.path.parent), "--variant", self.name]
        kept = {key: manifest.settings[key] for key in manifest.given_settings}
        chosen = [word for each in assigned(kept | self.expects) for word in ("--set", each)]
        run = ["pipeline", "run", *where, "--stage", BUNDLE_STAGES[manifest.kind], *chosen]
        fit = ["trainer", "fit", *where, "--recipe", self.name, "--model", model]
        return f"  {shlex.join(run)}\n  {shlex.join(fit)}"


@cache
def every_recipe() -> dict[str, Recipe]:
    content = read_yaml(Path(__file__).with_suffix(".yaml"))
    return {name: Recipe(name=name, **fields) for name, fields in content.items()}


def named(name: str | None) -> Recipe | None:
    if name is None:
        return None
    check_known(name, [*every_recipe(), NO_RECIPE], "recipe")
    return every_recipe().get(name)


def default_for(known_dataset: str | None, model: str) -> Recipe | None:
    suited = (
        r for r in every_recipe().values() if known_dataset in r.datasets and model in r.models
    )
    return next(suited, None)
