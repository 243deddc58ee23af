"""Why a model scored a row as it did, in the names of the user's own columns."""

from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from hopmill.bundle import Bundle
from hopmill.errors import InputError
from hopmill.wording import class_in_prose
from trainer.data.batches import Tensors, flattened
from trainer.data.hop_inputs import HopInputs
from trainer.data.rows import Rows, fixed_sample
from trainer.results.causes import Cause, causes_of, connectedness
from trainer.runs.folder import Run
from trainer.training.learner import Outputs, Predictor
from trainer.training.state import load_state, save_state

MOST_REASONS = 3
LEAST_SHARE = 0.1  # Of a row's first reason. A smaller one is not worth reading.
TYPICAL_ROWS = 256

Key = TypeVar("Key")


class Wording(NamedTuple):
    """What a reason says of a value that is at most the middle, and of one above it."""

    middle: float
    low: str
    high: str


def keep_typical_rows(run: Run, model: Predictor, bundle: Bundle, train_rows: Rows) -> None:
    """Reasons compare a row with these, so they do not depend on what else an export holds."""
    tensors = [tensor.cpu() for tensor in _sample(model, bundle, train_rows)]
    save_state(run.typical_rows_path, {"tensors": tensors})


def typical_rows(run: Run, model: Predictor, bundle: Bundle) -> Tensors:
    """The run's or, if it has lost them or never had any, some of this bundle's."""
    with suppress(InputError):
        return tuple(
            x.to(model.inputs.device) for x in load_state(run.typical_rows_path)["tensors"]
        )
    return _sample(model, bundle, np.arange(bundle.num_rows))


def _sample(model: Predictor, bundle: Bundle, rows: Rows) -> Tensors:
    size = min(TYPICAL_ROWS, model.scoring_batch_size)
    (batch,) = model.inputs.loader(bundle)(fixed_sample(rows, size), size)
    return tuple(tensor.clone() for tensor in batch.tensors)


class Reasons:
    """A reason's number is what it adds to the log-odds or, in a regression, to the prediction."""

    def __init__(self, model: Predictor, bundle: Bundle, typical: Tensors) -> None:
        assert isinstance(model.inputs, HopInputs)
        self._model, self._inputs, self._degrees = model, model.inputs, bundle.array("degree")
        self._typical = typical
        places, self._cause_of = numbered(causes_of(self._inputs))
        self.causes = [*places]
        self._first_cells = np.unique(self._cause_of.numpy(), return_index=True)[1]
        means = flattened(typical).mean(dim=0).cpu()[self._first_cells].tolist()
        self._wordings = [*map(_wording, self.causes, means)]

        # With no neighbour, a hop holds the node's own values, or else nothing.
        manifest = model.inputs.trained_on
        loops = manifest.settings["neighbor2seq.self_loops"] and not manifest.is_timed
        alone = [c._replace(hop=0) if loops else connectedness(self._inputs) for c in self.causes]
        self._if_alone = torch.tensor(
            [places.get(alone[at], at) if c.is_of_a_hop else at for at, c in enumerate(self.causes)]
        )
        own = {cause.name: place for cause, place in places.items() if not cause.hop}
        flags = (c for c in manifest.columns or () if c.flag_of in own and c.name in own)
        self._gaps = [(own[str(flag.flag_of)], own[flag.name]) for flag in flags]

    @torch.no_grad()
    def effects(self, batch: Outputs) -> Tensor:
        """(rows, causes), on the CPU."""
        direction, units = self._model.task.explained(batch.values), self._inputs.label_units
        by_cell = self._model.explain(batch.tensors, direction, self._typical).cpu().double()
        effects = added_by_place(by_cell, self._cause_of, len(self.causes))
        is_alone = torch.from_numpy(self._degrees[batch.rows] == 0)
        effects[is_alone] = added_by_place(effects[is_alone], self._if_alone, len(self.causes))
        own = batch.tensors[0][:, 0].cpu()
        for column, flag in self._gaps:  # A value that was filled in is neither high nor low.
            is_missing = own[:, self._first_cells[flag]] > 0
            effects[is_missing, flag] += effects[is_missing, column]
            effects[is_missing, column] = 0
        return effects if units is None else effects * units.deviation

    def of(self, batch: Outputs) -> list[str]:
        """For each row, the largest effects in words."""
        effects, task = self.effects(batch), self._model.task
        chosen = effects.abs().topk(min(MOST_REASONS, len(self.causes)), dim=1).indices
        classes = task.explained(batch.values).argmax(dim=1).tolist()
        cells = torch.from_numpy(self._first_cells)[chosen]
        values = flattened(batch.tensors).cpu().gather(1, cells).tolist()
        label_slices = {span[-1]: place for place, span in enumerate(self._inputs.label_spans)}
        if label_slices:
            shares = self._inputs.label_shares(batch.tensors[1]).cpu().numpy()
            is_reached = self._inputs.is_reached(batch.tensors[1]).tolist()

        def words(row: int, place: int, value: float) -> str:
            if (cause := self.causes[place]).kind == "labels":
                if not is_reached[row][at := label_slices[cause.hop]]:
                    return f"no {cause.subject}" if cause.hop > 1 else "no labelled neighbour"
                if task.has_classes:
                    share, name = shares[row, at, classes[row]], task.classes[classes[row]]
                    return f"{cause.subject} are {share:.0%} {class_in_prose(name)}"
            middle, low, high = self._wordings[place]
            return high if value > middle else low

        lines, sizes = [], effects.gather(1, chosen).tolist()
        for row, (places, found) in enumerate(zip(chosen.tolist(), sizes, strict=True)):
            line = "; ".join(
                f"{words(row, place, value)} ({_signed(size)})"
                for place, value, size in zip(places, values[row], found, strict=True)
                if abs(size) > LEAST_SHARE * abs(found[0])
            )
            is_named = line and task.names_explained_class
            lines.append(
                f"for {class_in_prose(task.classes[classes[row]])}: {line}" if is_named else line
            )
        return lines


def numbered(keys: Iterable[Key]) -> tuple[dict[Key, int], Tensor]:
    """A place for each distinct key, in the order that they come in; and every key's place."""
    places: dict[Key, int] = {}
    return places, torch.tensor([places.setdefault(key, len(places)) for key in keys])


def added_by_place(values: Tensor, places: Tensor, count: int) -> Tensor:
    """Each column added into its place among so many."""
    return values.new_zeros(len(values), count).index_add_(1, places, values)


def _wording(cause: Cause, mean: float) -> Wording:
    if cause.kind == "unsigned":
        return Wording(mean, cause.subject, cause.subject)
    if cause.kind == "yes or no" and not cause.hop:  # Scaling leaves a 0/1 column's 0 as it is.
        return Wording(0.0, f"not {cause.subject}", cause.subject)
    verb = "are" if cause.kind == "labels" else "is"
    return Wording(mean, f"{cause.subject} {verb} low", f"{cause.subject} {verb} high")


def _signed(size: float) -> str:
    if "e" not in (text := f"{size:+.2g}"):  # This is far quicker, but may have an exponent.
        return text
    return np.format_float_positional(size, 2, fractional=False, trim="-", sign=True)
