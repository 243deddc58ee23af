"""A model's inputs, as the things that a reader would call them."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from hopmill.bundle import Manifest
from hopmill.columns import is_random
from trainer.data.hop_inputs import HopInputs


class Cause(NamedTuple):
    """Inputs that make sense to a reader only together."""

    kind: Literal["number", "yes or no", "labels", "mass", "unsigned"]
    name: str
    column: str  # The one in the user's table, which a category or a word is a part of.
    hop: int = 0
    is_up_to_hop: bool = False  # It is of the nearer hops too.

    @property
    def is_of_a_hop(self) -> bool:
        """Whether it is one column at a hop after 0."""
        return self.hop > 0 and self.kind != "labels" and not self.is_up_to_hop

    @property
    def subject(self) -> str:
        if not (self.is_of_a_hop or self.kind == "labels"):
            return self.name
        noun = {"number": "mean ", "yes or no": "share of "}.get(self.kind, "") + self.name
        return f"neighbours' {noun}" if self.hop == 1 else f"{noun} within {self.hop} hops"


def connectedness(inputs: HopInputs) -> Cause:
    return Cause("mass", "connectedness", "(connectedness)", inputs.hops[-1], True)


def causes_of(inputs: HopInputs) -> Iterator[Cause]:
    """One for each input, in their order."""
    features, scaling, last = [*_features(inputs.trained_on)], inputs.scaling, inputs.hops[-1]
    place = Cause("unsigned", "position in the graph", "(position in the graph)", last, True)
    for hop in inputs.hops:
        causes = [place if is_random(cause.name) else cause._replace(hop=hop) for cause in features]
        yield from causes
        if scaling is not None:
            # A mask's flag says that its share is 0.
            yield from (causes[at] for at in (scaling.masks.column_list if scaling.masks else ()))
            yield connectedness(inputs) if hop else place  # The mass of hop 0 is 1 on every node.
    for span in inputs.label_spans:
        labels = Cause("labels", "labels", "(known labels)", span[-1], len(span) > 1)
        yield from [labels] * inputs.shape.label_width


def _features(manifest: Manifest) -> Iterator[Cause]:
    """At hop 0."""
    special = {name: Cause("yes or no", name, name) for name in manifest.masks}
    for column in manifest.columns or ():
        name, history = column.name, column.history
        if column.flag_of:
            special[name] = Cause("yes or no", name, column.flag_of)
        elif history and history.statistic == "mask":  # Its hops are counts of walks that decay.
            special[name] = Cause("unsigned", "recency of edges", "(recency of edges)")
        elif history:
            source = f"{history.of}.{history.direction}.{history.value or history.statistic}"
            special[name] = Cause("number", name, source)
    for vocabulary, names in manifest.vocabularies:
        source, known = vocabulary.column, len(vocabulary.words)
        special |= {name: Cause("yes or no", name, source) for name in names[:known]}
        # A hash decides which rare values share a feature, so one of those means nothing.
        special |= dict.fromkeys(
            names[known:], Cause("unsigned", f"rare values of {source}", source)
        )
    for name in manifest.feature_names:
        yield special.get(name) or Cause(
            "yes or no" if manifest.binary_features else "number", name, name
        )
