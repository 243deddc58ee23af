"""`trainer tune`: searches a model's settings. It reads no test row."""

import math
import shlex
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import optuna
import xxhash
import yaml
from optuna import distributions
from pydantic import BaseModel

from hopmill import locks
from hopmill.errors import HopmillError, InputError
from hopmill.files import write_text
from hopmill.progress import say
from hopmill.wording import assigned
from trainer.devices import DeviceMemoryError
from trainer.experiments.choice import Choice
from trainer.metrics import metric_named
from trainer.runs.folder import OTHER_WORK_ADVICE, changes_between, check_unused, read_record
from trainer.settings import Range, SearchSpace
from trainer.training.forecast import Forecast, Part
from trainer.training.learner import DivergedError
from trainer.training.state import Control, OutOfTimeError

RECORD_NAME = "trials.json"
TRIAL = Part("trial")
RANDOM_TRIALS = 6
DIGITS = 3  # More would only make the settings harder to read.


class Trial(BaseModel):
    settings: dict[str, Any]  # Those that are searched.
    valid: float | None = None
    valid_loss: float | None = None
    epochs: int = 0
    seconds: float = 0.0
    failure: str | None = None


class SearchRecord(BaseModel):
    identity: dict[str, Any]  # What must agree for a second `tune` to be the same search.
    trials: list[Trial] = []
    under_way: dict[str, Any] | None = None  # The settings that a saved training belongs to.

    @property
    def best(self) -> Trial | None:
        scored = [trial for trial in self.trials if trial.valid is not None]
        return max(scored, key=lambda t: (self.merit(t), -(t.valid_loss or 0)), default=None)

    def merit(self, trial: Trial) -> float:
        """Higher is better, and a trial that failed is the worst."""
        metric = metric_named(self.identity["metric"])
        return -math.inf if trial.valid is None else metric.merit(trial.valid)


class Search:
    def __init__(self, choice: Choice, seed: int, out: Path | None) -> None:
        self._choice, self._seed, self._first = choice, seed, choice.setup
        self._show = metric_named(self._first.metric).show
        settings, manifest = self._first.settings, choice.bundle.manifest
        space = settings.search_space(manifest)
        self._space = {key: values for key, values in space.items() if key not in choice.given}
        if not self._space:
            raise InputError(
                f"Nothing is left to search: {', '.join(space)} are all given. "
                "To go on with a search, repeat the command that began it."
            )
        identity = {"model": choice.model, "bundle": manifest.fingerprint, "seed": seed}
        self._record = SearchRecord(
            identity=identity | settings.recorded() | {"searched": [*self._space]}
        )
        self._path = out or self._default_folder()
        self._record_path, self._config_path = self._path / RECORD_NAME, self._path / "best.yaml"

    def run(
        self, trials: int | None, deadline: float = math.inf, started: float | None = None
    ) -> dict[str, Any]:
        """`started` and `deadline` are on the monotonic clock."""
        most, forecast = trials or sys.maxsize, Forecast(started, deadline)
        with locks.writing(self._path), forecast.shown():
            self._begin()
            for trial in self._record.trials:
                forecast.remember(TRIAL, trial.seconds)
            try:
                while (left := most - len(self._record.trials)) > 0 and time.monotonic() < deadline:
                    with forecast.part(TRIAL, later=[TRIAL._replace(share=left - 1)]):
                        self._try_next(trials, deadline, forecast)
            except OutOfTimeError:
                say("The time is up. Repeat the command to go on.")
            self._save()
        return self._result()

    def _default_folder(self) -> Path:
        """That of an earlier search with this identity, or else a new one."""
        searches, model = self._choice.folder.searches, self._choice.model
        for path in sorted(searches.glob(f"{model}-*/{RECORD_NAME}")):
            with suppress(InputError):
                earlier = read_record(SearchRecord, path, "search").identity
                if not changes_between(earlier, self._record.identity):
                    return path.parent
        digest = xxhash.xxh32_hexdigest(self._record.model_dump_json().encode())
        return searches / f"{model}-{digest}"

    def _begin(self) -> None:
        if self._record_path.exists():
            earlier = read_record(SearchRecord, self._record_path, "search")
            if changes := changes_between(earlier.identity, self._record.identity):
                raise InputError(
                    f"{self._path} holds another search: {'; '.join(changes)}. {OTHER_WORK_ADVICE}"
                )
            self._record = earlier
        else:
            check_unused(self._path)
        done = len(self._record.trials)
        say(
            f"Searching {', '.join(self._space)} for {self._choice.model}, by the validation "
            f"{self._first.metric}, in {self._path}."
            + (f" {done} trials are done." if done else "")
        )

    def _try_next(self, trials: int | None, deadline: float, forecast: Forecast) -> None:
        record, started = self._record, time.monotonic()
        number = len(record.trials) + 1
        title = f"trial {number}" + (f" of {trials}" if trials else "")
        control = Control(title, self._path / f".trial-{number}.pt", deadline, forecast=forecast)
        if record.under_way is None:
            control.forget()  # It could only be another search's.
            record.under_way = self._propose()
            self._save()
        trial = Trial(settings=record.under_way)
        try:
            setup = self._choice.setup_with(trial.settings)
            _, history = setup.train(self._seed, control)
            trial.valid, trial.valid_loss = history.best["valid"], history.best["valid_loss"]
            trial.epochs = len(history.epochs)
        except (DivergedError, DeviceMemoryError) as error:
            trial.failure = str(error)
        trial.seconds = round(time.monotonic() - started, 3)
        record.trials, record.under_way = [*record.trials, trial], None
        self._save()
        control.forget()
        outcome = str(trial.failure) if trial.valid is None else self._show(trial.valid)
        if trial is record.best:
            outcome += ", the best so far"
        say(forecast.after(f"{title}: {outcome} ({' '.join(assigned(trial.settings))})"))

    def _propose(self) -> dict[str, Any]:
        """The defaults come first, so that the best is never worse than they are."""
        if finished := [(t.settings, self._record.merit(t)) for t in self._record.trials]:
            return next_settings(self._space, finished, self._seed)
        defaults = self._first.settings.recorded()
        shape = self._first.input_shape
        read = {"hops": self._choice.bundle.manifest.hops, "label_hops": shape.label_hops}
        return {
            key: read.get(key) if defaults[key] is None else defaults[key] for key in self._space
        }

    def _save(self) -> None:
        write_text(self._record_path, self._record.model_dump_json(indent=2) + "\n")
        if (best := self._record.best) and best.valid is not None:
            settings = self._choice.setup_with(best.settings).settings.recorded()
            write_text(
                self._config_path,
                f"# The best of {len(self._record.trials)} trials, with a validation "
                f"{self._first.metric} of {self._show(best.valid)}.\n"
                f"# Made for the bundle {str(self._choice.bundle.path)!r}.\n"
                + yaml.safe_dump({"model": self._choice.model} | settings, sort_keys=False),
            )

    def _result(self) -> dict[str, Any]:
        trials, best = self._record.trials, self._record.best
        if best is None:
            raise HopmillError(
                f"Every trial has failed. The last: {trials[-1].failure}"
                if trials
                else "No trial has ended in that time. Repeat the command to go on with the first, "
                "or shorten each with --set epochs=N."
            )
        fit = ["trainer", "fit", "--bundle", self._choice.bundle.path, "--root", self._choice.root]
        return {
            "model": self._choice.model,
            "metric": self._first.metric,
            "valid": best.valid,
            "valid_nodes": len(self._first.data.valid_rows),
            "is_timed": self._choice.bundle.manifest.is_timed,
            "default_valid": trials[0].valid,
            "trials": len(trials),
            "best_trial": trials.index(best) + 1,
            "settings": best.settings,
            "config": str(self._config_path),
            "command": shlex.join(map(str, [*fit, "--config", self._config_path])),
        }


def next_settings(
    space: SearchSpace, finished: Sequence[tuple[Mapping[str, Any], float]], seed: int
) -> dict[str, Any]:
    """By Optuna's tree-structured Parzen estimator, from each finished trial's settings and merit.

    The study is made anew from those each time, and seeded by their number. So a search that was
    stopped goes on exactly as it would have, and its state is one small file.
    """
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    trial_seed = int(np.random.default_rng([seed, len(finished)]).integers(2**31))
    sampler = optuna.samplers.TPESampler(n_startup_trials=RANDOM_TRIALS, seed=trial_seed)
    study = optuna.create_study(direction="maximize", sampler=sampler)
    every = {key: _distribution(values) for key, values in space.items()}
    for settings, score in finished:
        # The first trial has the defaults, which need not all be in the space.
        inside = {key: settings[key] for key in space if _holds(space[key], settings.get(key))}
        used = {key: every[key] for key in inside}
        study.add_trial(optuna.trial.create_trial(params=inside, distributions=used, value=score))
    return {
        key: float(f"{value:.{DIGITS}g}") if isinstance(value, float) else value
        for key, value in study.ask(every).params.items()
    }


def _distribution(values: Range | Sequence[Any]) -> distributions.BaseDistribution:
    if not isinstance(values, Range):
        return distributions.CategoricalDistribution(values)
    if isinstance(values.low, int) and isinstance(values.high, int):
        return distributions.IntDistribution(values.low, values.high, log=values.is_log)
    return distributions.FloatDistribution(values.low, values.high, log=values.is_log)


def _holds(values: Range | Sequence[Any], value: Any) -> bool:
    if isinstance(values, Range):
        return value is not None and bool(values.low <= value <= values.high)
    return value in values
