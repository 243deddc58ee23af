"""The features of timed rows: ingest's, and the statistics and masks that the sweep adds.

Each decays in the hops as its mask does. A statistic with a half-life keeps that one, so its hop 1
is the recent state of the recent neighbours. Any other feature takes the middle half-life.

An edge with no time carries only what does not decay. So if there are such edges, ingest's features
keep their own masks, and do not.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from hopmill.columns import DIRECTIONS, Column, Preparation, type_mask
from hopmill.errors import InputError
from hopmill.history import History, Statistic
from hopmill.wording import show, some
from pipeline.sources.clock import Clock
from pipeline.stages.ingest.statistics import Scale, logarithmic
from pipeline.stages.ingest.storing import check_distinct, check_has_the_runs
from pipeline.stages.ingested import Ingested

AGE_UNIT_SHARE = 1 / 8  # Of the shortest half-life. Shorter ages are spaced evenly.
NEVER_HALF_LIVES = 64  # Of the longest. It is the age of a node that has had no edge.
LONG_RUN: Sequence[Statistic] = ("sum", "mean", "min", "max", "last")

Scales = Mapping[tuple[int, int], Scale]  # By the places of the relation and the column.


@dataclass(frozen=True)
class TimedColumns:
    stored: Ingested
    clock: Clock
    half_lives: Sequence[float]  # In rising order.
    undirected: Collection[str]  # The relations whose edges count at both their ends.

    def fitted(self, scales: Scales, has_statistics: bool, is_encoded: bool) -> list[Column]:
        own = [Column(**fields) for fields in self.stored.columns or []]
        if all(relation.is_timed for relation in self.stored.relations):
            usual = {mask: self._usual(mask) for mask in type_masks(self.stored)}
            own = [c.model_copy(update={"mask": usual.get(c.mask or "", c.mask)}) for c in own]
        added = [*self._masks(), *(self._statistics(scales) if has_statistics else ())]
        plain = {} if is_encoded else {"curve": None}
        columns = [*own, *(column.model_copy(update=plain) for column in added)]
        check_distinct([column.name for column in columns])
        return columns

    def of_run(self, like: Preparation) -> list[Column]:
        """Ingest has the run's other columns already."""
        added = [column for column in like.columns if column.history]
        offered = {column.name for column in (*self._masks(), *self._statistics({}))}
        if not all(c.name in offered for c in added if c.history and not c.history.direction):
            then = some([show(c.name) for c in added if c.history and not c.history.direction], 3)
            raise InputError(
                f"The run of --like has the features {then}. Leave neighbor2seq.half_lives as the "
                "run had it, and give the times as it had them: as dates, or as numbers."
            )
        check_has_the_runs(added, offered)
        return [*(Column(**fields) for fields in self.stored.columns or []), *added]

    def _named(self, name: str, half_life: float | None) -> str:
        return name if half_life is None else f"{name}.{self.clock.show_duration(half_life)}"

    def _usual(self, mask: str) -> str:
        return self._named(mask, self.half_lives[len(self.half_lives) // 2])

    def _masks(self) -> Iterator[Column]:
        for mask in type_masks(self.stored):
            for half_life in self.half_lives:
                history = History(statistic="mask", of=mask, half_life=half_life)
                yield Column(name=self._named(mask, half_life), history=history)

    def _statistics(self, scales: Scales) -> Iterator[Column]:
        masks = type_masks(self.stored)
        for place, relation in enumerate(self.stored.relations):
            for end in (0, 1) if relation.is_timed else ():
                mask, keys = masks[relation.between[end]], (relation.name, DIRECTIONS[end])
                yield self._column(*keys, mask, "age", None, None, Scale())
                for half_life in (None, *self.half_lives):
                    yield self._column(*keys, mask, "count", None, half_life, Scale())
                for at, value in enumerate(relation.values):
                    scale = scales.get((place, at), Scale())
                    for statistic in LONG_RUN:
                        yield self._column(*keys, mask, statistic, value, None, scale)
                    for half_life in self.half_lives:
                        yield self._column(*keys, mask, "mean", value, half_life, scale)

    def _column(
        self,
        relation: str,
        direction: str,
        mask: str,
        statistic: Statistic,
        value: str | None,
        half_life: float | None,
        scale: Scale,
    ) -> Column:
        fill, curve = scale.median, scale.sum_curve if statistic == "sum" else scale.curve
        if statistic == "age":
            fill = NEVER_HALF_LIVES * self.half_lives[-1]
            curve = logarithmic(0, AGE_UNIT_SHARE * self.half_lives[0])
        words = (relation, direction, *([] if value is None else [value]), statistic)
        return Column(
            name=self._named(".".join(words), half_life),
            fill=fill,
            curve=curve,
            mask=self._usual(mask) if half_life is None else self._named(mask, half_life),
            of_both_ends=relation in self.undirected,
            history=History(
                statistic=statistic,
                of=relation,
                direction=direction,
                value=value,
                half_life=half_life,
            ),
        )


def type_masks(stored: Ingested) -> list[str]:
    return [type_mask(name) for name in stored.node_types or [""]]


def hop_half_lives(columns: Sequence[Column]) -> list[float | None]:
    """How each decays in the hops."""
    of_masks = {c.name: c.history.half_life for c in columns if c.history and not c.mask}
    return [of_masks.get(column.mask or column.name) for column in columns]
