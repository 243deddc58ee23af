"""Grows trees with LightGBM.

The task gives the derivatives and the scores, so the trees learn and stop as a network would.
"""

import copy
import math
import time
from dataclasses import dataclass
from typing import Any, NamedTuple

import lightgbm
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hopmill.bundle import Bundle
from hopmill.progress import say
from hopmill.stopping import uninterrupted
from trainer.data.rows import Rows, fixed_sample
from trainer.training.display import Display
from trainer.training.forest import Matrix
from trainer.training.learner import Epoch, History, Outputs, Stopping
from trainer.training.state import Control, State
from trainer.training.training_set import TrainingSet
from trainer.training.trees import Trees, as_matrix

MOST_BYTES = 1 << 29  # Of the training rows, as float32. Past it they are a sample.
BYTES_PER_SCORE = 48  # Its copies and its derivatives, here and in LightGBM.
VALID_SHARE = 4  # The validation rows take at most this much less.
BINS = 63
ROW_SHARE = 0.8  # For each tree.
# What one tree may add to a score. For a rare class Newton's step is huge, and overshoots.
MOST_STEP = 1.0
MOST_ROUNDS = 2000
EPOCH_ROUNDS = 5  # The trees are validated every so many rounds.
PATIENCE = 12  # Epochs.
# Work is counted in values that a tree looks at. A core does about 1e8 a second.
SAVED_WORK = 3e9
WORK_PER_SPLIT = 100  # For each input. It is the search of the bins, which few rows do not shorten.


class Rounds(NamedTuple):
    most: int
    saved_every: int  # A whole number of epochs.
    options: dict[str, Any]  # LightGBM's.


@dataclass
class Nodes:
    rows: Rows
    binned: lightgbm.Dataset  # It holds a byte for each value.
    labels: Tensor
    scores: Tensor  # Those of the boosters that are done.


class Boosting:
    """One training. LightGBM cannot save its draws, so a new booster begins where it may resume."""

    def __init__(
        self, learner: Trees, data: TrainingSet, control: Control, epochs: int | None = None
    ) -> None:
        """A refit takes just so many `epochs`, and its data has no validation rows."""
        self._learner, self._control = learner, control
        settings, task, labels = learner.settings, learner.task, data.train_bundle.array("labels")
        self._history = History(metric=str(settings.metric), goes_by_loss=True)
        self._done, self._best = list[str](), list[str]()

        row_bytes = 4 * learner.inputs.shape.values + BYTES_PER_SCORE * task.num_outputs
        rows = fixed_sample(data.train_rows, most_rows := max(MOST_BYTES // row_bytes, 1))
        if len(rows) < len(data.train_rows):
            taken = f"{len(rows):,} {data.train_bundle.manifest.row_noun}"
            self._history.remark = f"To bound their memory, the trees took {taken}."
        self._rounds = self._plan(len(rows), epochs)
        most = math.ceil(self._rounds.most / EPOCH_ROUNDS)
        self._stopping = Stopping(most, epochs or PATIENCE, control)
        self._display = Display(self._stopping, EPOCH_ROUNDS)
        self._train = self._load(data.train_bundle, rows, None)
        self._every = [self._train]
        if len(data.valid_rows):
            rows = data.valid_sample(most_rows // VALID_SHARE)
            self._every.append(self._load(data.valid_bundle, rows, self._train.binned))
        self._data = data
        self._class_weights = task.class_weights(settings.class_weights, labels, self._train.rows)
        learner.start = task.constant_outputs(self._train.labels)

    def run(self) -> History:
        """Leaves the learner with the trees that validated best."""
        if not any(
            map(self._train.binned.feature_num_bin, range(self._train.binned.num_feature()))
        ):
            # No input varies, which LightGBM refuses. With no tree, the outputs are a constant.
            self._history.add(self._epoch([nodes.scores for nodes in self._every], seconds=0.0))
            return self._history
        with (
            self._control.resuming(self._state, self._resume),
            self._display.training(self._history),
        ):
            while self._stopping.epochs_left(self._history):
                self._run_booster()
                self._control.save(self._state)
        if self._control.is_time_up():
            self._history.remark = f"{self._history.remark} Their time ran out.".lstrip()
        self._learner.plant(self._best)
        return self._history

    def _plan(self, rows: int, epochs: int | None) -> Rounds:
        learner, settings = self._learner, self._learner.settings
        assert settings.leaf_size is not None, "settings must be adapted first"
        values, scores = learner.inputs.shape.values, learner.task.free_outputs
        share = settings.column_share or min(max(4 / math.sqrt(values), 0.05), 0.5)
        splits = min(settings.leaves, rows // settings.leaf_size)
        work = scores * values * share * (rows + WORK_PER_SPLIT * splits)
        most = settings.rounds or min(max(int(learner.work / work), EPOCH_ROUNDS), MOST_ROUNDS)
        if epochs is None:
            learner.shrinkage = settings.shrinkage or min(max(10 / most, 0.04), 0.3)
        else:
            most = min(epochs * EPOCH_ROUNDS, settings.rounds or MOST_ROUNDS)
        options = {
            "objective": "none",
            "metric": "none",
            "num_class": scores,
            "learning_rate": learner.shrinkage,
            "num_leaves": settings.leaves,
            "min_data_in_leaf": settings.leaf_size,
            "feature_fraction": share,
            "bagging_fraction": ROW_SHARE,
            "bagging_freq": 1,
            "lambda_l2": 1.0,
            "max_delta_step": MOST_STEP / learner.shrinkage,
            "max_bin": BINS,
            "min_data_in_bin": 1,
            "feature_pre_filter": False,
            "deterministic": True,
            "force_col_wise": True,
            "num_threads": torch.get_num_threads(),
            "verbosity": -1,
        }
        return Rounds(most, EPOCH_ROUNDS * math.ceil(SAVED_WORK / work / EPOCH_ROUNDS), options)

    def _load(self, bundle: Bundle, rows: Rows, bins: lightgbm.Dataset | None) -> Nodes:
        learner, start = self._learner, 0
        inputs = np.empty((len(rows), learner.inputs.shape.values), np.float32)
        for batch in learner.inputs.loader(bundle)(rows, learner.scoring_batch_size):
            inputs[start : start + len(batch.rows)] = as_matrix(batch.tensors)
            start += len(batch.rows)
        binned = lightgbm.Dataset(inputs, reference=bins, params=self._rounds.options).construct()
        scores = torch.zeros(len(rows), learner.task.free_outputs)
        return Nodes(rows, binned, torch.from_numpy(bundle.array("labels")[rows]), scores)

    def _run_booster(self) -> None:
        """The state changes only at its end, so a stop loses the whole booster and nothing else."""
        history, rounds = copy.deepcopy(self._history), self._rounds
        seed = int(np.random.default_rng([self._learner.seed, len(self._done)]).integers(2**31))
        booster = lightgbm.Booster(rounds.options | {"seed": seed}, self._train.binned)
        for nodes in self._every[1:]:
            booster.add_valid(nodes.binned, "valid")
        best_round, first = None, len(history.epochs) * EPOCH_ROUNDS
        for done in range(first, first + rounds.saved_every, EPOCH_ROUNDS):
            started, count = time.perf_counter(), min(EPOCH_ROUNDS, rounds.most - done)
            with self._display.track(f"round {done + 1}", count, "rounds") as advance:
                for _ in range(count):
                    self._control.check_deadline()
                    booster.update(fobj=self._derivatives)
                    advance(1)
            scores = self._scores(booster)
            if history.add(self._epoch(scores, time.perf_counter() - started)):
                best_round = booster.current_iteration()
            self._display.show(history)
            if not self._stopping.epochs_left(history):
                break
        with uninterrupted():
            if best_round is not None:
                self._best = [*self._done, booster.model_to_string(best_round)]
            self._done.append(booster.model_to_string())
            self._history = history
            for nodes, now in zip(self._every, scores, strict=True):
                nodes.scores = now

    def _derivatives(self, added: NDArray[Any], _: object) -> tuple[Matrix, Matrix]:
        task, train = self._learner.task, self._train
        outputs = self._learner.outputs_of(_with(added, train))
        slope, curvature = task.derivatives(outputs, train.labels, self._class_weights)
        # LightGBM wants a lone score's flat.
        first, second = (
            x[:, -task.free_outputs :].squeeze(1).contiguous() for x in (slope, curvature)
        )
        return first.numpy(), second.numpy()

    def _scores(self, booster: lightgbm.Booster) -> list[Tensor]:
        """LightGBM has them already, but gives them only to a function that evaluates."""
        found = list[Tensor]()

        def keep(added: NDArray[Any], _: object) -> tuple[str, float, bool]:
            found.append(_with(added, self._every[len(found)]))
            return "", 0.0, False

        booster.eval_train(keep)
        booster.eval_valid(keep)
        return found

    def _epoch(self, scores: list[Tensor], seconds: float) -> Epoch:
        learner, (train, *valid) = self._learner, map(self._learner.outputs_of, scores)
        loss = learner.task.loss(train, self._train.labels, self._class_weights).item()
        epoch = {"train_loss": loss, "seconds": seconds, "waiting_seconds": 0.0}
        for outputs, nodes in zip(valid, self._every[1:], strict=True):
            batch = Outputs(nodes.rows, outputs, outputs, nodes.labels)
            epoch |= learner.judge([batch], self._data)
        return epoch

    def _state(self) -> State:
        scores = [nodes.scores for nodes in self._every]
        return {"done": self._done, "best": self._best, "scores": scores} | vars(self._history)

    def _resume(self, state: State) -> None:
        self._done, self._best = state.pop("done"), state.pop("best")
        for nodes, scores in zip(self._every, state.pop("scores"), strict=True):
            nodes.scores = scores
        self._history = History(**state)
        say(f"{self._control.title}: resuming after round {len(state['epochs']) * EPOCH_ROUNDS}")


def _with(added: NDArray[Any], nodes: Nodes) -> Tensor:
    return nodes.scores + torch.from_numpy(added.astype(np.float32)).reshape(nodes.scores.shape)
