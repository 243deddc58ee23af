"""One trained seed of a run, on disk."""

from dataclasses import dataclass
from typing import Any, Self

from hopmill.bundle import Bundle, Manifest
from hopmill.errors import InputError
from trainer.data.compatibility import UnsuitableBundleError
from trainer.devices import Loading
from trainer.runs.advice import like_advice
from trainer.runs.folder import Run
from trainer.training.catalog import MODELS
from trainer.training.learner import Learner, Weights
from trainer.training.state_files import load_state, save_state


@dataclass(frozen=True)
class Checkpoint:
    model: str
    settings: dict[str, Any]
    manifest: dict[str, Any]  # Of the bundle that it was trained on.
    weights: Weights
    threshold: float  # As a margin. It is 0 for a task that has none.
    seed: int
    valid: float
    best_epoch: int  # Counted from 1.
    epochs: int

    def save(self, run: Run) -> None:
        save_state(run.checkpoint_path(self.seed), vars(self))

    @classmethod
    def load(cls, run: Run, seed: int) -> Self:
        return cls(**load_state(run.checkpoint_path(seed)))

    @classmethod
    def best_of(cls, run: Run) -> Self:
        """That of the seed that validated best."""
        return max((cls.load(run, seed) for seed in run.record().seeds), key=lambda c: c.valid)

    def restore(self, run: Run, bundle: Bundle, loading: Loading = "auto") -> Learner:
        """Its learner, on the CPU and ready to read `bundle`, unless that does not suit it."""
        model, trained_on = MODELS[self.model], Manifest.model_validate(self.manifest)
        settings = model.settings_type(**self.settings, loading=loading)
        learner = model.new_learner(settings, trained_on, self.seed)
        learner.load_state_dict(self.weights)
        try:
            learner.inputs.match(bundle)
        except UnsuitableBundleError as error:
            raise InputError(f"{error.problem} {like_advice(run, trained_on, bundle)}") from error
        return learner
