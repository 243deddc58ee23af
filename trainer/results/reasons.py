"""Why a model scored a row as it did, in the names of the user's own columns."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hopmill.bundle import Manifest
from hopmill.columns import is_random
from trainer.data.batches import Loader, flattened
from trainer.data.hop_inputs import HopInputs
from trainer.data.rows import Rows, fixed_sample
from trainer.training.learner import Outputs, Predictor

MOST_REASONS = 3
LEAST_SHARE = 0.1  # Of a row's first reason. A smaller one is not worth reading.
TYPICAL_ROWS = 256


class Cause(NamedTuple):
    """Inputs that make sense to a reader only together."""

    kind: Literal["number", "yes or no", "labels", "mass", "unsigned"]
    name: str
    column: str  # The one in the user's table, which a category or a word is a part of.
    hop: int
    is_up_to_hop: bool = False  # It is of the nearer hops too.

    @property
    def subject(self) -> str:
        if self.kind in ("mass", "unsigned"):
            is_plain = self.is_up_to_hop or self.hop < 2
            return self.name if is_plain else f"{self.name} within {self.hop} hops"
        if not self.hop:
            return self.name
        noun = {"number": "mean ", "yes or no": "share of ", "labels": ""}[self.kind] + self.name
        return f"neighbours' {noun}" if self.hop == 1 else f"{noun} within {self.hop} hops"


class Reasons:
    """A reason's number is what it adds to the log-odds or, in a regression, to the prediction."""

    def __init__(self, model: Predictor, loader: Loader, rows: Rows) -> None:
        """A row is compared with a fixed sample of these."""
        assert isinstance(model.inputs, HopInputs)
        self._model, self._inputs = model, model.inputs
        places: dict[Cause, int] = {}
        cause_of = [places.setdefault(cause, len(places)) for cause in _causes(self._inputs)]
        self.causes, self._cause_of = [*places], torch.tensor(cause_of)
        self._first_cells = np.unique(cause_of, return_index=True)[1]
        size = min(TYPICAL_ROWS, model.scoring_batch_size)
        (batch,) = loader(fixed_sample(rows, size), size)
        self._typical = tuple(tensor.clone() for tensor in batch.tensors)
        self._means = flattened(self._typical).mean(dim=0)

    @torch.no_grad()
    def effects(self, batch: Outputs) -> Tensor:
        """(rows, causes), on the CPU."""
        direction, units = self._model.task.explained(batch.values), self._inputs.label_units
        by_cell = self._model.explain(batch.tensors, direction, self._typical).cpu().double()
        by_cause = by_cell.new_zeros(len(by_cell), len(self.causes))
        by_cause.index_add_(1, self._cause_of, by_cell)
        return by_cause if units is None else by_cause * units.deviation

    def of(self, batch: Outputs) -> list[str]:
        """For each row, the largest effects in words."""
        effects, task = self.effects(batch), self._model.task
        chosen = effects.abs().topk(min(MOST_REASONS, len(self.causes)), dim=1).indices
        classes = task.explained(batch.values).argmax(dim=1).tolist()
        values = flattened(batch.tensors)
        is_high = (values > self._means).cpu().numpy()
        shares = [self._inputs.label_shares(x).cpu().numpy() for x in batch.tensors[1:]]
        label_slices = {span[-1]: place for place, span in enumerate(self._inputs.label_spans)}

        def words(row: int, place: int) -> str:
            cause, is_above = self.causes[place], is_high[row, self._first_cells[place]]
            if cause.kind == "labels" and task.has_classes:
                around = shares[0][row, label_slices[cause.hop]]
                if not around.any():
                    return f"no {cause.subject}"
                return (
                    f"{cause.subject} are {around[classes[row]]:.0%} {task.classes[classes[row]]}"
                )
            if cause.kind == "unsigned":
                return cause.subject
            if cause.kind == "yes or no" and not cause.hop:
                return cause.subject if is_above else f"not {cause.subject}"
            verb = "are" if cause.kind == "labels" else "is"
            return f"{cause.subject} {verb} {'high' if is_above else 'low'}"

        lines, sizes = [], effects.gather(1, chosen).tolist()
        for row, (places, found) in enumerate(zip(chosen.tolist(), sizes, strict=True)):
            line = "; ".join(
                f"{words(row, place)} ({_signed(size)})"
                for place, size in zip(places, found, strict=True)
                if abs(size) > LEAST_SHARE * abs(found[0])
            )
            # With several labels a node, nothing else says which of them is meant.
            is_named = line and task.name == "multilabel"
            lines.append(f"for {task.classes[classes[row]]}: {line}" if is_named else line)
        return lines


def _signed(size: float) -> str:
    return np.format_float_positional(size, 2, fractional=False, trim="-", sign=True)


def _causes(inputs: HopInputs) -> Iterator[Cause]:
    """One for each input, in their order."""
    features, scaling, last = [*_features(inputs.trained_on)], inputs.scaling, inputs.hops[-1]
    place = Cause("unsigned", "position in the graph", "(position in the graph)", last, True)
    connectedness = Cause("mass", "connectedness", "(connectedness)", last, True)
    for hop in inputs.hops:
        causes = [place if is_random(cause.name) else cause._replace(hop=hop) for cause in features]
        yield from causes
        if scaling is not None:
            # A mask's flag says that its share is 0.
            yield from (causes[at] for at in (scaling.masks.column_list if scaling.masks else ()))
            yield connectedness if hop else place  # The mass of hop 0 is 1 on every node.
    for span in inputs.label_spans:
        labels = Cause("labels", "labels", "(known labels)", span[-1], len(span) > 1)
        yield from [labels] * inputs.shape.label_width


def _features(manifest: Manifest) -> Iterator[Cause]:
    """At hop 0."""
    columns = {column.name: column for column in manifest.columns or ()}
    flags = {name: name for name in manifest.masks}
    flags |= {name: column.flag_of for name, column in columns.items() if column.flag_of}
    for vocabulary, names in manifest.vocabularies:
        flags |= dict.fromkeys(names, vocabulary.column)
    for name in manifest.feature_names:
        history = columns[name].history if name in columns else None
        if history is None:
            is_flag = name in flags or manifest.binary_features
            yield Cause("yes or no" if is_flag else "number", name, flags.get(name, name), 0)
        elif history.statistic == "mask":  # Its hops are counts of walks that decay.
            yield Cause("unsigned", "recency of the edges", "(recency of the edges)", 0)
        else:
            source = f"{history.of}.{history.direction}.{history.value or history.statistic}"
            yield Cause("number", name, source, 0)
