"""Several learners on one bundle, blended on validation.

The members differ in how much they read. For each of those sights there is a blend of the members
that read no more. The widest is the model. The others are its baselines, and its answer for a node
that the training labels do not reach.
"""

import copy
import time
from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from hopmill.bundle import Bundle
from hopmill.progress import say
from trainer.data.batches import Tensors
from trainer.data.label_summary import SummaryInputs, scaled_weight
from trainer.data.narrowed import Narrowed, Sight, features_in
from trainer.data.rows import Rows, fixed_places
from trainer.metrics import metric_named
from trainer.tasks.blending import Blend
from trainer.training.forecast import Part
from trainer.training.learner import History, Learner, Outputs, Predictor
from trainer.training.state import Control, State, Weights, on_cpu, prefixed, under
from trainer.training.training_set import TrainingSet

BASELINES = {"no_graph": Sight.OWN, "constant": Sight.NOTHING}
LEAST_SHARE = 0.05  # A member with less of a blend is not worth its time in predicting.
# A member is taken alone if it beats the blend by this much over the root of the validation rows.
CLEAR_LEAD = 0.25
# Labels reach a node if they weigh what this quantile does in validation, less a margin.
REACH_QUANTILE, REACH_MARGIN = 0.01, 0.5
SAMPLED_ROWS = 20_000
BLEND_STATE = ("weights", "offsets", "thresholds", "least_label_weight", "epochs")
BLENDING_SHARE = 0.1  # Of the time, as a member's is.


class Candidate(NamedTuple):
    name: str
    sight: Sight
    share: float  # Of the time, if that is bounded.
    make: Callable[[Narrowed], Learner]


class Member(NamedTuple):
    learner: Learner
    inputs: Narrowed
    share: float


class Ensemble(Learner):
    inputs: SummaryInputs

    def __init__(self, settings: Any, inputs: SummaryInputs, seed: int) -> None:
        super().__init__(settings, inputs, seed)
        has = {
            Sight.LABELS: inputs.shape.label_hops > 0,
            Sight.HOPS: True,
            Sight.OWN: bool(features_in(Sight.OWN, inputs.trained_on)),
        }
        self.sights = [sight for sight in has if has[sight]]  # From the widest down.
        self.members: dict[str, Member] = {}
        for name, sight, share, make in self.candidates():
            narrowed = Narrowed(inputs, sight)
            self.members[name] = Member(make(narrowed), narrowed, share)
        self._lead = next(iter(self.members.values()))
        self.scoring_batch_size = min(m.learner.scoring_batch_size for m in self.members.values())
        self._sight, self._embeds = self.sights[0], False
        # By sight: each member's weight, the offsets and the threshold.
        self._weights = torch.zeros(len(Sight), len(self.members))
        self._offsets = torch.zeros(len(Sight), self.task.num_outputs)
        self._thresholds = torch.zeros(len(Sight), dtype=torch.float64)
        self._least_label_weight = torch.zeros(())
        self._epochs = torch.zeros(len(self.members), dtype=torch.int64)  # Those that were kept.

    @abstractmethod
    def candidates(self) -> Iterator[Candidate]:
        """The first gives the embeddings and the learning curves."""

    def fit(self, data: TrainingSet, control: Control) -> History:
        show = metric_named(self.settings.metric).show

        def train(name: str, part: Control) -> State:
            started, history = time.perf_counter(), self.members[name].learner.fit(data, part)
            score = f"valid {self.settings.metric} {show(history.best['valid'])}"
            say(f"{part.title}: {control.forecast.after(score)}. {history.remark}".rstrip())
            return {"history": vars(history), "seconds": time.perf_counter() - started}

        found = self._in_turn([*self.members], train, control)
        histories = [History(**each["history"]) for each in found]
        self._epochs = torch.tensor([history.best_epoch + 1 for history in histories])
        lead = replace(histories[0], remark="")
        shares = self._blend(data)
        with control.forecast.validating(len(data.valid_rows)):
            lead.final = self.validate(self.inputs.loader(data.valid_bundle), data)
        lead.members = [
            {"name": name, "valid": history.epochs[history.best_epoch]["valid"]}
            | {"share": share, "seconds": each["seconds"]}
            for name, history, each, share in zip(
                self.members, histories, found, shares.tolist(), strict=True
            )
        ]
        return lead

    def refit(self, data: TrainingSet, epochs: int, control: Control) -> None:
        """The blends stay as they are, and so do the members that only a baseline has."""
        kept = dict(zip(self.members, self._epochs.tolist(), strict=True))

        def train(name: str, part: Control) -> State:
            self.members[name].learner.refit(data, kept[name], part)
            return {}

        is_used = (self._weights[Sight.HOPS :] > 0).any(dim=0).tolist()
        self._in_turn([n for n, used in zip(kept, is_used, strict=True) if used], train, control)

    def _in_turn(
        self, names: list[str], train: Callable[[str, Control], State], control: Control
    ) -> list[State]:
        """What `train` returns for each member. A finished one is saved, and not trained again."""
        done, forecast = control.saved(), control.forecast
        turns = [Part(name, self.members[name].share) for name in names]
        for place, turn in enumerate(turns):
            name, learner = turn.name, self.members[turn.name].learner
            if name in done:
                learner.load_weights(done[name]["weights"])
                if seconds := done[name].get("seconds"):  # A refit's are not saved.
                    forecast.remember(turn, seconds)
                    forecast.resume(seconds)
                continue
            waiting = BLENDING_SHARE + sum(other.share for other in turns[place:])
            with forecast.part(turn, turns[place + 1 :]):
                found = train(name, part := control.part(name).within(turn.share / waiting))
            done[name] = found | {"weights": on_cpu(learner.weights())}
            control.save(done.copy)
            part.forget()
        return [done[name] for name in names]

    def _blend(self, data: TrainingSet) -> Tensor:
        """Returns each member's share of the widest blend: of how far it moves the rows' scores."""
        held = [
            member.learner.held_outputs(member.inputs.loader(data.valid_bundle), data)
            for member in self.members.values()
        ]
        outputs, labels = torch.stack([each for each, _ in held]), held[0][1]
        sights = torch.tensor([member.inputs.sight for member in self.members.values()])
        for sight in Sight:
            # The constant is in a blend only where there is nothing else: the offsets stand for it.
            places = ((sights <= sight) & (sights > Sight.NOTHING)).nonzero().ravel()
            if sight > Sight.OWN and not (sights == sight).any():  # It has nothing to add.
                self._weights[sight] = self._weights[sight - 1]
                self._offsets[sight] = self._offsets[sight - 1]
            elif len(places):
                blend = self._best_blend(outputs[places], labels, data)
                self._weights[sight, places], self._offsets[sight] = blend
            else:
                self._weights[sight] = (sights == Sight.NOTHING).float()
            blended = Blend(self._weights[sight], self._offsets[sight]).of(outputs)
            self._thresholds[sight] = self._judged(blended, labels, data)["threshold"]
        if Sight.LABELS in self.sights:
            weights = self._label_weights(data.valid_bundle, data.valid_sample(SAMPLED_ROWS))
            none = scaled_weight(torch.zeros(())) + 1e-3
            reached = weights[weights > none]
            least = reached.quantile(REACH_QUANTILE) - REACH_MARGIN if len(reached) else torch.inf
            self._least_label_weight = torch.as_tensor(least).maximum(none)
        direction = self.task.explained(outputs.mean(dim=0))
        moves = ((outputs - outputs.mean(dim=1, keepdim=True)) * direction).sum(dim=2)
        sizes = self._weights[self._sight] * moves.abs().mean(dim=1)
        return sizes / sizes.sum() if sizes.any() else (sights == Sight.NOTHING).float()

    def _best_blend(self, outputs: Tensor, labels: Tensor, data: TrainingSet) -> Blend:
        """The likeliest blend of these members, unless one of them clearly has a better metric."""
        metric, offsets = metric_named(self.settings.metric), self.task.free_outputs
        scales = torch.cat(
            [self.blend_of(each[None], labels, offsets, data).weights for each in outputs]
        )

        def among(is_in: Tensor) -> Blend:
            scaled = (outputs * scales[:, None, None])[is_in]
            found, weights = self.blend_of(scaled, labels, offsets, data), torch.zeros(len(outputs))
            weights[is_in] = found.weights
            return Blend(weights, found.offsets)

        def merit(blended: Tensor) -> float:
            return metric.merit(self._judged(blended, labels, data)["valid"])

        blend = among(torch.ones(len(outputs), dtype=torch.bool))
        if not (is_in := blend.weights >= LEAST_SHARE * blend.weights.sum()).all():
            blend = among(is_in)
        blend = Blend(blend.weights * scales, blend.offsets)
        # A shift of each class could ruin a member's metric, so one that stands alone has none.
        alone = [self.calibration_of(each, labels, data) for each in outputs]
        merits = [merit(one.of(each[None])) for one, each in zip(alone, outputs, strict=True)]
        best, of_blend = int(np.argmax(merits)), merit(blend.of(outputs))
        unit = abs(of_blend) if metric.kind == "error" else 1.0
        if merits[best] - of_blend <= CLEAR_LEAD * unit / len(labels) ** 0.5:
            return blend
        return Blend(
            alone[best].weights * (torch.arange(len(outputs)) == best), alone[best].offsets
        )

    def _judged(self, outputs: Tensor, labels: Tensor, data: TrainingSet) -> dict[str, float]:
        return self.judge([Outputs(np.arange(len(labels)), outputs, outputs, labels)], data)

    def _label_weights(self, bundle: Bundle, rows: Rows) -> Tensor:
        batches = self.inputs.loader(bundle)(rows, self.scoring_batch_size)
        return torch.cat([self.inputs.label_weights(b.tensors[1]).cpu().clone() for b in batches])

    def calibrate(self, data: TrainingSet, history: History) -> None:
        """Its blends have done that."""

    def _sights_of(self, tensors: Tensors) -> Tensor:
        """The sight whose blend each row gets. It is on the CPU."""
        sights = torch.full((len(tensors[0]),), int(self._sight))
        if self._sight == Sight.LABELS:
            weights = self.inputs.label_weights(tensors[1]).cpu()
            sights[weights < self._least_label_weight] = int(Sight.HOPS)
        return sights

    def _used(self, tensors: Tensors, sights: Tensor) -> Iterator[tuple[Member, Tensor, Tensor]]:
        """Each member that has a part in some row, with those rows and its weight in each."""
        device = tensors[0].device
        for member, weights in zip(self.members.values(), self._weights[sights].T, strict=True):
            if len(rows := weights.nonzero().ravel()):
                yield member, rows.to(device), weights[rows, None].to(device)

    def infer(self, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        sights = self._sights_of(tensors)
        outputs = self._offsets[sights].to(tensors[0].device)
        for member, rows, weights in self._used(tensors, sights):
            own = (tensor[rows] for tensor in member.inputs.narrow(*tensors))
            outputs.index_add_(0, rows, weights * member.learner.infer(*own)[0])
        return outputs, self._lead.learner.infer(*tensors)[1] if self._embeds else outputs[:, :0]

    def give_embeddings(self) -> None:
        self._lead.learner.give_embeddings()
        self._embeds = True

    def contributions(self, tensors: Tensors, direction: Tensor, typical: Tensors) -> Tensor:
        total = direction.new_zeros(len(direction), self.inputs.shape.values)
        for (learner, inputs, _), rows, weights in self._used(tensors, self._sights_of(tensors)):
            own = tuple(tensor[rows] for tensor in inputs.narrow(*tensors))
            found = learner.contributions(own, weights * direction[rows], inputs.narrow(*typical))
            by_cell = found.new_zeros(len(rows), total.shape[1])  # Far faster than one 2-D index.
            total.index_add_(0, rows, by_cell.index_copy_(1, inputs.cells, found))
        return total

    def baselines(self) -> dict[str, tuple[Predictor, float]]:
        views: dict[str, tuple[Predictor, float]] = {}
        for name, sight in BASELINES.items():
            view = copy.copy(self)
            view._sight = sight
            views[name] = view, self._thresholds[sight].item()
        return views

    def notes_on(self, bundle: Bundle) -> list[str]:
        if self._sight < Sight.LABELS:
            return []
        weights = self._label_weights(bundle, fixed_places(bundle.num_rows, SAMPLED_ROWS))
        if (share := (weights < self._least_label_weight).float().mean().item()) < 0.05:
            return []
        if bundle.manifest.label_hops:
            return [
                f"Few or no training labels reach {share:.0%} of the nodes. The members that read "
                "no label hops score those."
            ]
        return [
            f"Warning: {bundle.path} has no label hops, so the members that read none score it, "
            "and may do worse. If it shares nodes with training, `pipeline run --like` carries "
            "their labels over, or says why it cannot."
        ]

    def weights(self) -> Weights:
        found = {f"blend/{name}": getattr(self, f"_{name}") for name in BLEND_STATE}
        for name, member in self.members.items():
            found |= prefixed(name, member.learner.weights())
        return found

    def load_weights(self, weights: Weights) -> None:
        for name in BLEND_STATE:
            setattr(self, f"_{name}", weights[f"blend/{name}"])
        for name, member in self.members.items():
            member.learner.load_weights(under(name, weights))

    def to(self, device: torch.device) -> Self:
        for member in self.members.values():
            member.inputs.to(device)
            member.learner.to(device)
        return self

    def describe(self, data: TrainingSet) -> str:
        return self._lead.learner.describe(data)

    def precision(self, device: torch.device) -> str:
        return self._lead.learner.precision(device)

    def num_parameters(self) -> int:
        is_used = self._weights[Sight.HOPS :].any(dim=0).tolist()
        members = zip(self.members.values(), is_used, strict=True)
        return sum(member.learner.num_parameters() for member, used in members if used)
