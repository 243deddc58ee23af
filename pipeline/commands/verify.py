"""`pipeline verify`: names each damaged, missing or stale piece of a dataset."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from hopmill.bundle import Bundle, Split
from hopmill.errors import InputError
from hopmill.files import if_writable
from hopmill.layout import BUNDLE_STAGES, outdated_marker
from hopmill.progress import say
from pipeline.dataset import HASHES_NAME, RECORD_NAME, DatasetRecord
from pipeline.engine import builds
from pipeline.engine.arrays import UnreadableChunksError
from pipeline.engine.budget import Memory, return_freed_memory
from pipeline.engine.builds import Build
from pipeline.engine.records import read_record
from pipeline.engine.store import CLAIMS_NAME, UNKNOWN_VARIANT, Claims, Store
from pipeline.job import Job, Request, choose_budget
from pipeline.only_copies import only_copies
from pipeline.raw_hashes import KnownHashes
from pipeline.sources.base import ArraySource
from pipeline.stages.base import TRAINING_SUFFIX
from pipeline.stages.geometry import Geometry
from pipeline.stages.ingest.in_place import ingested_features
from pipeline.stages.ingest.writing import ingested_shape
from pipeline.stages.stored_csr import StoredCsr
from pipeline.verify import hops, subgraphs
from pipeline.verify.stored import Problem, check_build, check_bundle


def verify(request: Request, sample: int) -> dict[str, Any]:
    return_freed_memory()
    job = Job(request, choose_budget(request, is_run=True))
    if not job.dataset.folder.store.is_dir():
        raise InputError(
            f"{job.dataset.folder.path} holds no store, so there is nothing to verify."
        )
    with job.runs.alone():
        verifier = _Verifier(job, job.open_store(), sample)
        problems = list(dict.fromkeys(verifier.problems()))
    return {
        "dataset": job.dataset.folder.name,
        "builds": len(verifier.store.builds),
        "bundles": len(verifier.bundles),
        "rows_recomputed": verifier.rows_recomputed,
        "not_recomputed": list(map(str, verifier.not_recomputed)),
        "problems": [vars(problem) | {"path": str(problem.path)} for problem in problems],
    }


def render(report: dict[str, Any]) -> str:
    problems = report["problems"]
    lines = [f"{each['kind']}: {each['path']}. {each['detail']}".rstrip() for each in problems]
    checked = (
        f"Checked {report['builds']} builds and {report['bundles']} bundles, and recomputed "
        f"{report['rows_recomputed']} rows"
    )
    if not problems and (skipped := ", ".join(report["not_recomputed"])):
        return f"{checked}. The checksums hold, but no row of {skipped} could be recomputed."
    if not problems:
        return f"{checked}: all is sound."
    return "\n".join(
        [*lines, f"{checked}. Repeat each `pipeline run`, with its own settings, to repair them."]
    )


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
        kept = only_copies(self._dataset, self.store)
        for key, build in self.store.builds.items():
            yield from check_build(build, self._workers(build), can_rebuild=key not in kept)
        damaged = set()
        for path in self.bundles:
            for problem in check_bundle(path):
                damaged.add(path)
                yield problem
        for variant, claims in self.store.claims.by_variant.items():
            if variant != UNKNOWN_VARIANT:
                current = {
                    stage: self.store.builds.get(c.current or "") for stage, c in claims.items()
                }
                yield from self._variant(variant or None, current, damaged)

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
        for each in dataset.vanished:
            path = Path(dataset.require_source().name, each.path)
            yield Problem(
                path, "missing", "Restore it, as the store has the only copy of its data."
            )
        if dataset.source is None:
            say("The raw files are not all there, so the store was not compared with them.")

    def _variant(
        self, variant: str | None, current: dict[str, Build | None], damaged: set[Path]
    ) -> Iterator[Problem]:
        """Compare with what the settings of its last runs would build now."""
        folder = self._dataset.folder
        for stage, build in current.items():
            if build is None:
                key = self.store.claims.by_variant[variant or ""][stage].current
                path = self.store.path / (f"{stage}-{key}" if variant else stage)
                if key and not path.exists():
                    yield Problem(path, "missing")
            elif stage == "ingest" and self._dataset.source is not None:
                old, new = build.record.identity.inputs, self._dataset.contents
                for name in sorted(name for name in old | new if old.get(name) != new.get(name)):
                    yield Problem(build.path, "stale", f"Since it was built, {name} has changed.")
        for kind, stage in BUNDLE_STAGES.items():
            path = folder.bundle(kind, variant)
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
        wrong: dict[str, list[int]] = {}
        rows_before = self.rows_recomputed
        try:
            if bundle.manifest.kind == "subgraphs":
                self._recompute_lists(bundle, wrong)
            else:
                yield from self._recompute_hops(bundle, build, wrong)
        except (UnreadableChunksError, _InputsGoneError):
            self.rows_recomputed = rows_before
            self.not_recomputed.append(bundle.path)
            say(f"{bundle.path} was not recomputed, as what it was made from is not all there.")
        except LookupError as error:  # Such as a node that is outside the graph.
            self.rows_recomputed = rows_before
            yield Problem(bundle.path, "wrong", f"Recomputing its rows failed with {error!r}.")
        for name, rows_found in wrong.items():
            if rows_found:
                detail = (
                    f"Row {min(rows_found)} is not what another method gives. To compute it anew, "
                    f"first run `pipeline clean --stage {build.record.identity.stage}` for each "
                    "variant that has the same rows."
                )
                yield Problem(bundle.path / name, "wrong", detail)

    def _recompute_lists(self, bundle: Bundle, wrong: dict[str, list[int]]) -> None:
        for view in {bundle, bundle.for_training()}:
            rows = self._choose(np.arange(len(view.array("split"))))
            wrong.setdefault("ppr_scores.npy", []).extend(subgraphs.wrong_lists(view, rows))

    def _recompute_hops(
        self, bundle: Bundle, build: Build, wrong: dict[str, list[int]]
    ) -> Iterator[Problem]:
        ingest = self._maker("ingest", build.record.identity.inputs)
        csr = self._maker("csr", {"the graph": build.record.identity.inputs["the graph"]})
        shape, source = ingested_shape(ingest), self._dataset.source
        chunk_bytes = Geometry(shape, bundle.manifest.settings["store.chunk_bytes"]).chunk_bytes
        self._job.budget.workers_for(Memory(hops.BYTES_PER_NODE * shape.nodes, 5 * chunk_bytes))
        has_raw = source is not None and ingest.record.identity.inputs == self._dataset.contents
        if has_raw and isinstance(source, ArraySource):
            direction = csr.outcome.facts["direction"]
            absent = hops.absent_edges(
                source.graph.edges, shape.edges, StoredCsr.of(csr), direction
            )
            yield from (Problem(csr.path, "wrong", f"It lacks the edge at {at}.") for at in absent)
        elif ingest.outcome.facts["in_place"]:
            raise _InputsGoneError

        is_apart = bundle.manifest.settings["inductive"] & (bundle.array("split") == Split.TRAIN)
        rows = self._choose(np.flatnonzero(~is_apart))
        graphs = [(ingest, csr, rows, bundle.array("node_index")[rows])]
        if is_apart.any():  # Those rows come first, in the order of their own graph's nodes.
            own = self._made_from(f"ingest{TRAINING_SUFFIX}", ingest)
            own_csr = self._made_from(f"csr{TRAINING_SUFFIX}", own, csr.record.identity.settings)
            rows = self._choose(np.flatnonzero(is_apart))
            graphs.append((own, own_csr, rows, rows))
        for stored, graph, rows, nodes in graphs:
            features = ingested_features(self._dataset, stored)
            edges = StoredCsr.of(graph)
            found = [*hops.wrong_hops(bundle, rows, nodes, edges, features)]
            if bundle.manifest.label_hops:
                found += hops.wrong_label_hops(bundle, rows, nodes, edges, stored is not ingest)
            for name, row in found:
                wrong.setdefault(name, []).append(row)

    def _finished(self, stage: str) -> Iterator[Build]:
        every = self.store.builds.values()
        return (b for b in every if b.record.identity.stage == stage and b.record.finished)

    def _maker(self, stage: str, inputs: dict[str, str]) -> Build:
        """The finished build of this stage whose outputs are among these inputs."""
        for build in self._finished(stage):
            if _feeds(build, inputs):
                return build
        raise _InputsGoneError

    def _made_from(self, stage: str, maker: Build, settings: dict[str, Any] | None = None) -> Build:
        for build in self._finished(stage):
            identity = build.record.identity
            if _feeds(maker, identity.inputs) and settings in (None, identity.settings):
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
        return self._job.budget.workers_for(Memory(task_bytes=max(chunks, default=0)))


def _feeds(maker: Build, inputs: dict[str, str]) -> bool:
    return all(
        inputs.get(f"the {name}", made) == made for name, made in maker.outcome.outputs.items()
    )
