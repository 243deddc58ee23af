"""`pipeline run`."""

import errno
import gc
import time
from collections import defaultdict
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from hopmill.bundle import Bundle
from hopmill.errors import HopmillError, InputError
from hopmill.files import is_in_memory
from hopmill.layout import mark_outdated, outdated_marker
from hopmill.progress import say
from pipeline.download import download
from pipeline.engine.budget import BudgetError, keep_freed_memory
from pipeline.engine.builds import Build
from pipeline.engine.bundle_writer import sweep
from pipeline.engine.execute import Executor, Threads
from pipeline.engine.published import bundle_problem, recheck
from pipeline.engine.runner import Runner, StageReport
from pipeline.engine.stage import Builds
from pipeline.engine.store import Store
from pipeline.jobs.job import Job, Request, Statuses, choose_budget
from pipeline.jobs.only_copies import only_copies
from pipeline.jobs.plan import budget_refusal, check_disk, describe_cost, plan_job
from pipeline.jobs.run_log import log_event, logged
from pipeline.retries import retrying
from pipeline.stages.bundling import BundleStage
from pipeline.stages.ingested import Ingested
from pipeline.stages.registry import NO_ONE_GRAPH

# As a network file system gives them while a server is away.
TRANSIENT_ERRORS = {
    *(errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.EAGAIN, errno.EBUSY, errno.EINTR),
    *(errno.ECONNRESET, errno.ENOTCONN, errno.EHOSTDOWN, errno.ESHUTDOWN, errno.ENOLCK),
}
PAUSES_S = (1, 5, 20)  # Between failures with no finished unit between them.

Reports = defaultdict[str, StageReport]  # By build name.


def run(request: Request) -> dict[str, Any]:
    started, reports, marked = time.monotonic(), Reports(StageReport), set[Path]()
    keep_freed_memory(False)
    try:
        # To try again from the top is to resume, which needs no state that may be spoilt.
        report = retrying(
            lambda: _attempt(request, reports, marked),
            lambda error: isinstance(error, OSError) and error.errno in TRANSIENT_ERRORS,
            PAUSES_S,
            work_done=lambda: sum(len(each.units_run) for each in reports.values()),
        )
    except HopmillError:
        # A run that is refused will not go on as it is, so the bundles that it marked still stand.
        for bundle in marked:
            outdated_marker(bundle).unlink(missing_ok=True)
        raise
    return report | {"seconds": round(time.monotonic() - started, 3)}


def _attempt(request: Request, reports: Reports, marked: set[Path]) -> dict[str, Any]:
    """Adds to `marked` each bundle that it marks as out of date."""
    if reports:  # A failed attempt's error may still hold its slab.
        gc.collect()
    with ExitStack() as stack:
        cluster = None
        if request.scheduler is not None:
            from pipeline.cluster.driver import Cluster

            cluster = stack.enter_context(Cluster(request))
            from pipeline.cluster.executor import (
                ClusterExecutor,  # Now that Dask is known to be here.
            )

            request = replace(request, root=request.root.absolute())  # For the workers to find.
        budget = cluster.budget if cluster else choose_budget(request, is_run=True)
        job = Job(request, budget)
        if name := job.dataset.download_name:
            # A budget or a disk that is too small is refused before the long wait.
            check_disk(job, planned := plan_job(job, job.survey()))
            download(name, request.root, planned["stages_disk_bytes"] * job.config.store.check_disk)
            job = Job(request, budget)
        if job.dataset.source is None:
            _ = job.dataset.contents  # Refuses one that was never here, before making its folder.
        with job.presence.joined(), logged(job, request):
            store = _prepare(job, reports, marked)
            executor = ClusterExecutor(cluster, job) if cluster else Threads(job.budget)
            builds = _run_stages(job, store, executor, reports, request.wait)
            _commit(job, store, builds)

    stages = {name: _stage_fields(build, reports[name]) for name, build in builds.items()}
    bundles = {s.bundle_kind: str(s.bundle_path) for s in job.stages if isinstance(s, BundleStage)}
    return job.report(stages) | {"bundles": bundles}


def _bundles(job: Job) -> dict[str, Path]:
    return {stage.build_name: stage.bundle_path for stage in job.stages if stage.bundle_path}


def _prepare(job: Job, reports: Reports, marked: set[Path]) -> Store:
    """Refuse what cannot work, and say what will be done."""
    for path in _bundles(job).values():
        with suppress(InputError):  # The survey sees what is wrong with that one.
            recheck(path, Bundle(path).manifest)
    job.check_files()
    statuses = job.survey(store := job.open_store())
    if any(status.state != "done" for status in statuses.values()):
        _check_can_run(job, store, statuses)
        _announce(job, statuses, _check_ahead(job, statuses, reports))
    _ = job.dataset.contents
    job.dataset.save_hashes()
    if job.scratch:  # Other people may be able to read a node's disk.
        job.scratch.mkdir(mode=0o700, parents=True, exist_ok=True)
        if is_in_memory(job.scratch):
            say(
                f"Warning: {job.scratch.parent} is in memory, so the scratch data will count "
                "against this job's memory, beside --memory. Give --scratch a folder on a disk."
            )
    for name, path in _bundles(job).items():
        if statuses[name].state != "done" and path.exists() and not outdated_marker(path).exists():
            marked.add(path)
            mark_outdated(path)
    return store


def _run_stages(job: Job, store: Store, executor: Executor, reports: Reports, wait: bool) -> Builds:
    def on_ready(build: Build, has_run: bool) -> None:
        if build.name == "ingest":
            ingested = Ingested.of(build)
            raw_shape = replace(ingested.shape, features=ingested.given_features)
            job.dataset.remember(raw_shape, build.outcome.outputs)
        if has_run:
            cost = _cost(reports[build.name])
            log_event(job.dataset.folder.log, "stage finished", stage=build.name, **cost)
            # What this stage has found, such as a hub, may change what the later ones need.
            _check_ahead(job, job.survey(), reports)

    try:
        return Runner(job.spares, store, executor, reports, on_ready, wait).run()
    except BudgetError as error:  # It names what one phase needs, and the later ones may need more.
        raise budget_refusal(job, job.survey(), error.needed_bytes) from error


def _commit(job: Job, store: Store, builds: Builds) -> None:
    """Only now that the whole run has succeeded is anything replaced for good."""
    folder, bundles = job.dataset.folder, _bundles(job)
    with job.presence.leaving() as is_last:
        store.commit(builds, is_last)
        with job.dataset.committing() as is_new_data:
            for bundle in (
                {*folder.bundles.glob("[!.]*")} - {*bundles.values()} if is_new_data else ()
            ):
                mark_outdated(bundle)
        if is_last:
            store.tidy(only_copies(job, store))
            sweep(folder.bundles, store.builds)
        for name, path in bundles.items():
            if problem := bundle_problem(path, builds[name].fingerprint):
                raise HopmillError(
                    f"Another run has written {path} since this one did: {problem}. To keep both, "
                    "give one a --variant."
                )
            outdated_marker(path).unlink(missing_ok=True)
            folder.mark_finished()


def _check_can_run(job: Job, store: Store, statuses: Statuses) -> None:
    """Refuse, before any work, what would fail later or would take the place of an only copy."""
    kept = only_copies(job, store) if job.dataset.source is None else set()
    for stage in job.stages:
        status, old = statuses[stage.build_name], store.previous(stage.build_name)
        if status.state != "done" and not status.is_waiting:
            stage.check_can_run()
        # An earlier build can stay beside its replacement. An earlier bundle cannot.
        is_replaced = old is not None and old is not status.build and old.fingerprint in kept
        if is_replaced and (path := stage.bundle_path) and path.exists():
            plan_job(job, statuses)  # Raises if no variant could be made either.
            raise InputError(
                f"{job.dataset.absent()}\nWithout them, {path} could not be made again, so it was "
                "not replaced. A run with --variant NAME leaves it alone."
            )


def _check_ahead(job: Job, statuses: Statuses, reports: Reports) -> dict[str, Any]:
    """Refuse a budget or a disk that is too small for the stages that are left."""
    check_disk(job, planned := plan_job(job, statuses))
    for name, fields in planned["stages"].items():
        reports[name].units_expected = fields["units_total"] or 0
    return planned


def _announce(job: Job, statuses: Statuses, planned: dict[str, Any]) -> None:
    say(f"{job.dataset.folder.name}: needs {describe_cost(planned)}.")
    if job.skipped:
        say(f"{', '.join(job.skipped)}: skipped. {NO_ONE_GRAPH}")
    for name, status in statuses.items():
        if status.state != "done" and status.reasons:
            fate = "may be replaced" if status.is_waiting else "to be replaced"
            say(f"{name}: {fate}, as {'; '.join(status.reasons)}.")
        if status.state == "partial" and status.units_done:
            say(f"{name}: resuming after {status.units_done:,} of {status.units_total:,} units.")


def _cost(report: StageReport) -> dict[str, Any]:
    return {
        "units_run": len(report.units_run),
        "seconds": round(report.seconds, 3),
        "peak_memory_bytes": report.peak_memory_bytes,
    }


def _stage_fields(build: Build, report: StageReport) -> dict[str, Any]:
    return _cost(report) | {
        "units_reused": max(build.record.units_total - len(report.units_run), 0),
        "fingerprint": build.fingerprint,
        # The lists, such as block boundaries, are long and are for later stages.
        **{key: value for key, value in build.outcome.facts.items() if not isinstance(value, list)},
    }
