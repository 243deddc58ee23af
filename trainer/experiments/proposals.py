"""Which settings to try next, by Optuna's tree-structured Parzen estimator.

The study is made anew from the finished trials each time, and seeded by their number. So a search
that was stopped goes on exactly as it would have, and its state is one small file.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import optuna
from optuna import distributions

from trainer.settings import Range, SearchSpace

RANDOM_TRIALS = 6
DIGITS = 3  # More would only make the settings harder to read.


def next_settings(
    space: SearchSpace, finished: Sequence[tuple[Mapping[str, Any], float]], seed: int
) -> dict[str, Any]:
    """`finished` has each trial's settings and its score, of which higher is better."""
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
