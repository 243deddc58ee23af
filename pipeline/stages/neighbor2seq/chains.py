"""Takes columns through the hops, one slab at a time.

Columns are independent, and so each slab's phases are a chain of their own. It starts from its last
checkpoint, or else from the columns themselves, and ends with the last hop that the bundle lacks.
"""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from hopmill.files import free_bytes
from pipeline.engine.arrays import StoredArray, ceil_div
from pipeline.engine.budget import Budget, Memory
from pipeline.engine.phases import Phase, Phases, Work, bringing_back
from pipeline.engine.shared import Shared
from pipeline.kernels.hops import aligned_zeros
from pipeline.stages.neighbor2seq.propagation import OTHERS, TARGETS, Propagation
from pipeline.stages.neighbor2seq.reach import Reach
from pipeline.stages.neighbor2seq.risk import Risk
from pipeline.stages.neighbor2seq.sizing import Sizing, choose_sizing, core_seconds, hop_seconds
from pipeline.stages.neighbor2seq.slab import Buffer, Slab
from pipeline.stages.neighbor2seq.step import Step

BundleWork = Mapping[int, Sequence[Work]]  # By block.
FEW_TARGETS = 0.25  # Of the nodes.


@dataclass(frozen=True)
class Demand:
    """The hops of a propagation that the bundle lacks."""

    propagation: Propagation
    # With each, the work that writes it there. It has none if the file takes other rows too.
    hops: Mapping[int, BundleWork]

    def steps_left(self, lanes: Sequence[int]) -> range:
        """The hops that have to be computed."""
        each = self.propagation
        wanted = (hop for hop in self.hops if hop and not self.is_in_bundle(hop))
        lacking = [hop for hop in wanted if not self._is_written(lanes, hop)]
        if not lacking:
            return range(0)
        before = range(min(lacking) - 1, 0, -1)
        start = next((hop for hop in before if each.has_checkpoint(lanes, hop)), 0)
        return range(start + 1, max(lacking) + 1)

    def is_in_bundle(self, hop: int) -> bool:
        if hop not in self.hops:
            return True
        work = [each for block in self.hops[hop].values() for each in block]
        receipts = self.propagation.build.receipts
        return bool(work) and not any(each.is_pending(receipts) for each in work)

    def _is_written(self, lanes: Sequence[int], hop: int) -> bool:
        arrays = [self.propagation.stored(lane, hop, TARGETS) for lane in lanes]
        return all(each.is_written(block) for each in arrays for block in range(each.layout.blocks))


def hop_phases(demands: Sequence[Demand], budget: Budget, lost_seconds: float) -> Phases[None]:
    demands = [demand for demand in demands if demand.steps_left(demand.propagation.lanes)]
    # Those with the same names have the same targets.
    for each in {demand.propagation.prefix: demand.propagation for demand in demands}.values():
        yield from each.new_reach().phases(each.columns.shared_bytes)
    wide = [demand for demand in demands if len(demand.propagation.lanes) > 1]
    processes = ceil_div(budget.processes, max(len(wide), 1))
    sized = [(each, choose_sizing(each.propagation, budget, processes)) for each in demands]
    # All use the same memory, as fresh memory is slow. Only what is touched counts.
    sizes = (sizing.buffers * sizing.buffer_size(each.propagation) for each, sizing in sized)
    buffer = Shared(aligned_zeros, max(sizes, default=0))
    seconds = sum(core_seconds(each.propagation, sizing) for each, sizing in sized)

    chains, leftovers, lost = [], [], []
    for demand, sizing in sized:
        each = demand.propagation
        risk = Risk(lost_seconds, seconds / budget.processes, budget.workers)
        # A run under another budget may have left the lanes at different hops.
        starts = [demand.steps_left([lane]).start for lane in each.lanes]
        for start, group in groupby(each.lanes, starts.__getitem__):
            alike = [*group]
            lanes = range(alike[0], alike[-1] + 1)
            if start:
                slabs = (lanes[at:][: sizing.lanes] for at in range(0, len(lanes), sizing.lanes))
                chains += [_Chain(demand, slab, sizing, buffer, risk).phases for slab in slabs]
                # With one buffer every hop must be stored anew. One repair then serves for all.
                for hop in demand.steps_left(lanes)[:-1] if sizing.buffers == 1 else ():
                    lost += [
                        array for array in each.checkpoint(lanes, hop) if array.has_lost_chunks()
                    ]
            else:
                leftovers += each.existing(lanes, range(each.hops), OTHERS)
    yield replace(bringing_back(lost), frees=leftovers)
    yield Phase("hops", [], Memory(), chains=chains)


@dataclass(frozen=True)
class _Chain:
    demand: Demand
    lanes: range
    sizing: Sizing
    buffer: Buffer
    risk: Risk

    def phases(self) -> Iterator[Phase]:
        each, hops = self.demand.propagation, self.demand.steps_left(self.lanes)
        reach, unsaved_seconds, is_loaded = each.new_reach(), 0.0, False
        scale = Shared(each.operator.node_scale, each.graph.csr)
        slabs = [
            Slab(self.buffer, place, scale, each.graph.nodes, self.lanes, each.lane_columns)
            for place in range(self.sizing.buffers)
        ]
        for hop in hops:
            source, is_last = slabs[(hop - hops.start) % len(slabs)], hop == hops[-1]
            result = slabs[(hop - hops.start + 1) % 2] if len(slabs) == 2 else None
            seconds = hop_seconds(each, sum(reach.expected_rows(hop)), len(self.lanes))
            is_saved = not is_last and (
                result is None or self._is_due(unsaved_seconds + self.risk.seconds(seconds))
            )
            step = replace(self._step(reach, hop, source, result, is_saved), is_last=is_last)
            phase = replace(self._phase(step), core_seconds=seconds)
            if phase.work and not is_loaded:
                loading = self._phase(self._step(reach, hop - 1, None, source, False))
                unsaved_seconds += yield from self._timed(loading)
            is_from_nothing = not any(a.is_present(0) for a in each.checkpoint(self.lanes, hop))
            taken_seconds = yield from self._timed(phase)
            if (
                is_from_nothing and seconds and not is_last
            ):  # The last has few rows, and tells little.
                self.risk.note(seconds, taken_seconds)
            unsaved_seconds = 0 if is_saved else unsaved_seconds + taken_seconds
            is_loaded = result is not None
            if is_saved or is_last:
                used_up = self._used_up(hop + 1 if is_last else hop)
                yield Phase("tidying", [], Memory(), frees=used_up)

    def _timed(self, phase: Phase) -> Phases[float]:
        started = time.monotonic()
        yield phase
        is_guess = self.demand.propagation.build.is_guess
        return self.risk.seconds(phase.core_seconds) if is_guess else time.monotonic() - started

    def _is_due(self, unsaved_seconds: float) -> bool:
        """A checkpoint that is only a precaution must not fill the disk."""
        each = self.demand.propagation
        if not self.risk.is_too_much(unsaved_seconds):
            return False
        array, size_bytes = each.stored(0, 1, OTHERS), 4 * self.sizing.buffer_size(each)
        return each.build.is_guess or free_bytes(array.elsewhere or array.path) > 2 * size_bytes

    def _bundle_work(self, hop: int) -> BundleWork:
        """A file's row has all the columns, so a narrower slab's rows wait in scratch."""
        has_all = len(self.lanes) == len(self.demand.propagation.lanes)
        return self.demand.hops.get(hop, {}) if has_all else {}

    def _step(
        self, reach: Reach, hop: int, source: Slab | None, result: Slab | None, is_saved: bool
    ) -> Step:
        each, bundle_work = self.demand.propagation, self._bundle_work(hop)
        expected_rows = reach.expected_rows(hop)
        is_kept = hop in self.demand.hops and not bundle_work
        if not hop:  # Many rows of it are as quickly read again from where they came.
            is_kept = is_kept and expected_rows[TARGETS] <= FEW_TARGETS * each.graph.nodes
        kinds = range(2 if is_saved else int(is_kept))
        stores = {
            lane: [each.stored(lane, hop, kind, expected_rows[kind]) for kind in kinds]
            for lane in self.lanes
            if kinds and (source or not hop)
        }
        return Step(each, reach, hop, self.lanes, source, result, stores, bundle_work)

    def _phase(self, step: Step) -> Phase:
        each, columns = self.demand.propagation, self.demand.propagation.columns
        width = columns.layout.columns or 1
        stop = min((self.lanes[-1] + 1) * each.lane_columns, width)
        title = f"hop {step.hop} of {columns.title} {self.lanes[0] * each.lane_columns}-{stop - 1}"
        loaded: Sequence[StoredArray] = ()
        if step.source is None:
            loaded = each.checkpoint(self.lanes, step.hop) if step.hop else columns.reads
        return Phase(
            title if step.source else f"loading {title}",
            step.work(),
            self.sizing.memory(each, is_exact=not each.build.is_guess),
            reads=[*loaded, *step.reach.marks],
            writes=[array for arrays in step.stores.values() for array in arrays],
            core_seconds=0 if step.hop else columns.load_seconds(len(self.lanes)),
            notes={columns.note: min(self.sizing.lanes * each.lane_columns, width)},
        )

    def _used_up(self, hop: int) -> list[StoredArray]:
        """What is stored of the hops before this one, and is not waiting for the bundle."""
        each, in_bundle = self.demand.propagation, [*filter(self.demand.is_in_bundle, range(hop))]
        others = each.existing(self.lanes, range(hop), OTHERS)
        return [*others, *each.existing(self.lanes, in_bundle, TARGETS)]
