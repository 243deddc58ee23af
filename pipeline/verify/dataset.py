"""`pipeline verify`: names each damaged, missing or stale piece of a dataset."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from hopmill.bundle import Bundle, Split
from hopmill.errors import InputError
from hopmill.files import if_writable
from hopmill.layout import BUNDLE_STAGES, outdated_marker
from hopmill.progress import say
from pipeline.dataset import HASHES_NAME
from pipeline.engine import builds
from pipeline.engine.arrays import UnreadableChunksError
from pipeline.engine.budget import Memory, keep_freed_memory
from pipeline.engine.builds import Build
from pipeline.engine.records import read_record
from pipeline.engine.store import CLAIMS_NAME, UNKNOWN_VARIANT, Claims, Store
from pipeline.jobs.job import Job, Request, choose_budget
from pipeline.jobs.only_copies import only_copies
from pipeline.origins import RECORD_NAME, DatasetRecord
from pipeline.raw_hashes import KnownHashes
from pipeline.sources.base import ArraySource
from pipeline.stages.graph import Graph
from pipeline.stages.views import TRAINING, WHOLE
from pipeline.verify import hops, subgraphs, timed
from pipeline.verify.stored import Problem, check_build, check_bundle


def verify(request: Request, sample: int) -> dict[str, Any]:
    keep_freed_memory(False)
    job = Job(request, choose_budget(request, is_run=True))
    folder = job.dataset.folder
    if not folder.store.is_dir():
        raise InputError(f"{folder.path} holds no store, so there is nothing to verify.")
    with job.presence.alone():
        verifier = _Verifier(job, job.open_store(), sample)
        problems = list(dict.fromkeys(verifier.problems()))
    return {
        "dataset": folder.name,
        "builds": len(verifier.store.builds),
        "bundles": len(verifier.bundles),
        "rows_recomputed": verifier.rows_recomputed,
        "not_recomputed": list(map(str, verifier.not_recomputed)),
        "problems": [vars(problem) | {"path": str(problem.path)} for problem in problems],
    }


class _InputsGoneError(Exception):
    """The store or the raw files no longer have what a bundle was made from."""


class _Verifier:
    def __init__(self, job: Job, store: Store, sample: int) -> None:
        self._job, self._dataset, self.store, self._sample = job, job.dataset, store, sample
        self.bundles = sorted(filter(Path.is_dir, job.dataset.folder.bundles.glob("[!.]*")))
        self.rows_recomputed = 0
        self.not_recomputed: list[Path] = []

    def problems(self) -> Iterator[Problem]:
        yield from self._records()
        yield from self._raw_files()
        kept = only_copies(self._job, self.store)
        for key, build in self.store.builds.items():
            yield from check_build(build, self._workers(build), can_rebuild=key not in kept)
        damaged = set()
        for path in self.bundles:
            for problem in check_bundle(path):
                damaged.add(path)
                yield problem
        for variant in self.store.claims.by_variant:
            if variant != UNKNOWN_VARIANT:
                yield from self._variant(variant, damaged)

    def _records(self) -> Iterator[Problem]:
        store = self.store
        has_finished = any(build.record.outcome for build in store.builds.values())
        for name, record_type, is_due in (
            (CLAIMS_NAME, Claims, bool(store.builds)),
            (RECORD_NAME, DatasetRecord, has_finished),
            (HASHES_NAME, KnownHashes, has_finished and bool(self._dataset.raw_files)),
        ):
            path = store.path / name
            if (is_due or path.exists()) and read_record(path, record_type) is None:
                yield Problem.of(path)
        for folder in set(store.folders()) - {build.path for build in store.builds.values()}:
            yield Problem.of(folder / builds.RECORD_NAME)

    def _raw_files(self) -> Iterator[Problem]:
        dataset = self._dataset
        for file in dataset.hashes.recheck(dataset.raw_files):
            yield Problem(file, "damaged", "Its content has changed, and its times have not.")
        with if_writable():
            dataset.save_hashes()
        advice = "Restore it, as the store has the only copy of its data."
        for each in dataset.vanished:
            yield Problem(Path(dataset.require_source().name, each.path), "missing", advice)
        if dataset.source is None:
            say("The raw files are not all there, so the store was not compared with them.")

    def _variant(self, variant: str, damaged: set[Path]) -> Iterator[Problem]:
        """Compare with what the settings of its last runs would build now."""
        claims = self.store.claims.by_variant[variant]
        current = {stage: self.store.builds.get(c.current or "") for stage, c in claims.items()}
        for stage, build in current.items():
            if build is None:
                key = claims[stage].current
                path = self.store.path / (f"{stage}-{key}" if variant else stage)
                if key and not path.exists():
                    yield Problem(path, "missing")
            elif stage == "ingest" and self._dataset.source is not None:
                old, new = build.record.identity.inputs, self._dataset.contents
                for name in sorted(name for name in old | new if old.get(name) != new.get(name)):
                    yield Problem(build.path, "stale", f"Since it was built, {name} has changed.")
        for kind, stage in BUNDLE_STAGES.items():
            path = self._dataset.folder.bundle(kind, variant or None)
            if (build := current.get(stage)) is None or path in damaged:
                continue
            if not path.exists():
                yield Problem(path, "missing")
            elif outdated_marker(path).exists():
                yield Problem(path, "stale", "Its data has changed, or its rebuild is unfinished.")
            elif (bundle := Bundle(path)).manifest.fingerprint != build.fingerprint:
                yield Problem(path, "stale", "It is from other settings or data than the store.")
            elif self._sample:
                yield from self._recompute(bundle, build)

    def _recompute(self, bundle: Bundle, build: Build) -> Iterator[Problem]:
        wrong: list[tuple[str, int]] = []  # The file and the row of each mismatch.
        rows_before = self.rows_recomputed
        try:
            if bundle.manifest.kind == "subgraphs":
                for view in {bundle, bundle.for_training()}:
                    rows = self._choose(np.arange(len(view.array("split"))))
                    wrong += (("ppr_scores.npy", row) for row in subgraphs.wrong_lists(view, rows))
            elif bundle.manifest.is_timed:
                wrong += self._recompute_timed(bundle, build)
            else:
                yield from self._recompute_hops(bundle, build, wrong)
        except (UnreadableChunksError, _InputsGoneError):
            self.rows_recomputed = rows_before
            self.not_recomputed.append(bundle.path)
            say(f"{bundle.path} was not recomputed, as what it was made from is not all there.")
        except LookupError as error:  # Such as a node that is outside the graph.
            self.rows_recomputed = rows_before
            yield Problem(bundle.path, "wrong", f"Recomputing its rows failed with {error!r}.")
        for name in dict(wrong):
            first = min(row for file, row in wrong if file == name)
            detail = (
                f"Row {first} is not what another method gives. To compute it anew, first run "
                f"`pipeline clean --stage {build.name}` for each variant that has the same rows."
            )
            yield Problem(bundle.path / name, "wrong", detail)

    def _whole_graph(self, bundle: Bundle, build: Build) -> Graph:
        csr = self._find("csr", build.is_made_from)
        ingest = self._find("ingest", lambda b: build.is_made_from(b) and csr.is_made_from(b))
        chunk_bytes = bundle.manifest.settings["store.chunk_bytes"]
        return Graph(WHOLE, {"ingest": ingest, "csr": csr}, self._dataset, chunk_bytes)

    def _recompute_timed(self, bundle: Bundle, build: Build) -> list[tuple[str, int]]:
        whole = self._whole_graph(bundle, build)
        self._job.budget.workers_for(timed.memory(whole))
        rows = self._choose(np.arange(bundle.num_rows))
        checked, wrong = timed.wrong_rows(bundle, whole, rows)
        self.rows_recomputed -= len(rows) - checked
        return wrong

    def _recompute_hops(
        self, bundle: Bundle, build: Build, wrong: list[tuple[str, int]]
    ) -> Iterator[Problem]:
        whole, source = self._whole_graph(bundle, build), self._dataset.source
        ingest, csr = whole.ingested.build, whole.csr.build
        chunk_bytes = whole.geometry.min_chunk_bytes
        chunks = 5 + 2 * whole.csr.is_weighted
        work_bytes = chunks * whole.geometry.chunk_bytes + whole.features.reader_bytes
        memory = Memory(hops.BYTES_PER_NODE * whole.nodes, work_bytes)
        self._job.budget.workers_for(memory)
        has_raw = source is not None and ingest.record.identity.inputs == self._dataset.contents
        if has_raw and isinstance(source, ArraySource):
            absent = hops.absent_edges(source.graph.pairs, whole.ingested.shape.edges, whole.csr)
            yield from (Problem(csr.path, "wrong", f"It lacks the edge at {at}.") for at in absent)
        elif whole.ingested.in_place and not has_raw:
            raise _InputsGoneError

        is_apart = bundle.manifest.settings["inductive"] & (bundle.array("split") == Split.TRAIN)
        rows = self._choose(np.flatnonzero(~is_apart))
        samples = [hops.Sample(bundle, whole, rows, bundle.array("node_index")[rows])]
        if is_apart.any():  # Those rows come first, in the order of the training graph's nodes.
            nodes = self._find(TRAINING.build_name("ingest"), lambda b: b.is_made_from(ingest))
            settings = csr.record.identity.settings
            edges = self._find(
                TRAINING.build_name("csr"),
                lambda b: b.is_made_from(nodes) and b.record.identity.settings == settings,
            )
            training = Graph(TRAINING, {"ingest": nodes, "csr": edges}, self._dataset, chunk_bytes)
            rows = self._choose(np.flatnonzero(is_apart))
            samples.append(hops.Sample(bundle, training, rows, rows))
        for sample in samples:
            found = [*sample.wrong_hops()]
            if bundle.manifest.label_hops:
                found += sample.wrong_label_hops()
            wrong += found

    def _find(self, name: str, is_wanted: Callable[[Build], bool]) -> Build:
        for build in self.store.builds.values():
            if build.name == name and build.record.finished and is_wanted(build):
                return build
        raise _InputsGoneError

    def _choose(self, rows: Any) -> Any:
        chosen = np.random.default_rng(0).choice(rows, min(self._sample, len(rows)), replace=False)
        self.rows_recomputed += len(chosen)
        return np.sort(chosen)

    def _workers(self, build: Build) -> int:
        chunks = (
            record.offsets[-1] * build.record.arrays[key.partition("/")[0]].row_bytes
            for receipt in build.receipts.values()
            for key, record in receipt.chunks.items()
        )
        return self._job.budget.workers_for(Memory(work_bytes=max(chunks, default=0)))
