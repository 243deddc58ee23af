"""`pipeline run`."""

import errno
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from hopmill.bundle import Bundle
from hopmill.errors import HopmillError, InputError
from hopmill.files import is_in_memory
from hopmill.layout import mark_outdated, outdated_marker
from hopmill.progress import say
from pipeline.commands.plan import (
    check_disk,
    check_files,
    check_memory,
    describe_cost,
    estimate_stages,
    plan_job,
    store_settings,
)
from pipeline.download import download
from pipeline.engine.budget import Budget, BudgetError, return_freed_memory
from pipeline.engine.builds import Build
from pipeline.engine.bundles import sweep
from pipeline.engine.execute import Executor, Threads
from pipeline.engine.published import bundle_problem, recheck
from pipeline.engine.runner import Runner, StageReport
from pipeline.engine.store import Store
from pipeline.engine.survey import StageStatus
from pipeline.job import Job, Request, choose_budget
from pipeline.only_copies import only_copies
from pipeline.run_log import log_event, versions

# As a network file system gives them while a server is away.
PASSING_ERRORS = {
    *(errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.EAGAIN, errno.EBUSY, errno.EINTR),
    *(errno.ECONNRESET, errno.ENOTCONN, errno.EHOSTDOWN, errno.ESHUTDOWN, errno.ENOLCK),
}
PAUSES_S = (1, 5, 20)  # Between failures with no finished unit between them.


def run(request: Request) -> dict[str, Any]:
    started = time.monotonic()
    return_freed_memory()
    marked: set[Path] = set()
    try:
        return _with_retries(request, marked) | {"seconds": round(time.monotonic() - started, 3)}
    except HopmillError:
        # A run that is refused will not go on as it is, so the bundles that it marked still stand.
        for bundle in marked:
            outdated_marker(bundle).unlink(missing_ok=True)
        raise


def _with_retries(request: Request, marked: set[Path]) -> dict[str, Any]:
    reports: dict[str, StageReport] = {}
    failures = units_before = 0
    while True:
        try:
            return _attempt(request, reports, marked)
        except OSError as error:
            # Going on from the top is what resuming does, and needs no state that may be spoilt.
            units = sum(len(report.fresh_units) for report in reports.values())
            failures, units_before = failures * (units == units_before), units
            if error.errno not in PASSING_ERRORS or failures == len(PAUSES_S):
                raise
            say(f"{error}. Trying again in {PAUSES_S[failures]} s.")
            time.sleep(PAUSES_S[failures])
            failures += 1


def _attempt(
    request: Request, reports: dict[str, StageReport], marked: set[Path]
) -> dict[str, Any]:
    with _workers(request) as (budget, executor_for):
        job = Job(request, budget)
        if name := job.dataset.download_name:
            # A budget or a disk that is too small is refused before the long wait.
            planned = plan_job(job, job.survey()[1])
            check_disk(job, planned)
            stages_bytes = planned["stages_disk_bytes"] if store_settings(job).check_disk else 0
            download(name, request.root, stages_bytes)
            job = Job(request, budget)
        if job.dataset.source is None:
            _ = job.dataset.contents  # Refuses one that was never here, before making its folder.
        with job.runs.joined(), _logged(job, request):
            builds = _bring_up_to_date(job, executor_for(job), reports, request.wait, marked)

    stages = {name: _stage_fields(build, reports[name]) for name, build in builds.items()}
    bundles = {s.bundle_kind: str(s.bundle_path) for s in job.stages if s.bundle_kind}
    return job.report(stages) | {"bundles": bundles}


@contextmanager
def _workers(request: Request) -> Iterator[tuple[Budget, Callable[[Job], Executor]]]:
    if request.scheduler is None:
        yield choose_budget(request, is_run=True), lambda job: Threads(job.budget)
        return
    from pipeline.cluster.driver import Cluster

    with Cluster(request) as cluster:
        yield cluster.budget, cluster.executor


@contextmanager
def _logged(job: Job, request: Request) -> Iterator[None]:
    log, started = job.dataset.folder.log, time.monotonic()
    log_event(
        log,
        "started",
        **job.report([stage.name for stage in job.stages]),
        memory_budget_bytes=job.budget.memory_bytes,
        workers=job.budget.workers,
        scheduler=request.scheduler,
        versions=versions(),
    )
    try:
        yield
    except BaseException as error:
        event = "stopped" if isinstance(error, KeyboardInterrupt) else "failed"
        log_event(log, event, seconds=round(time.monotonic() - started, 1), cause=str(error))
        raise
    log_event(log, "finished", seconds=round(time.monotonic() - started, 1))


def _bring_up_to_date(
    job: Job, executor: Executor, reports: dict[str, StageReport], wait: bool, marked: set[Path]
) -> dict[str, Build]:
    """Adds to `marked` each bundle that it marks as out of date."""
    dataset, folder = job.dataset, job.dataset.folder
    bundles = {stage.name: stage.bundle_path for stage in job.stages if stage.bundle_path}
    for path in bundles.values():
        with suppress(InputError):  # The survey sees what is wrong with that one.
            recheck(path, Bundle(path).manifest)
    check_files(job)
    store, statuses = job.survey()
    if any(status.state != "done" for status in statuses.values()):
        _check_can_run(job, store, statuses)
        _announce(job, statuses)
    _ = dataset.contents
    dataset.save_hashes()
    if job.scratch:  # Other people may be able to read a node's disk.
        job.scratch.mkdir(mode=0o700, parents=True, exist_ok=True)
        if is_in_memory(job.scratch):
            say(
                f"Warning: {job.scratch.parent} is in memory, so the scratch data will count "
                "against this job's memory, beside --memory. Give --scratch a folder on a disk."
            )
    for name, path in bundles.items():
        if statuses[name].state != "done" and path.exists() and not outdated_marker(path).exists():
            marked.add(path)
            mark_outdated(path)

    def after_stage(name: str) -> None:
        log_event(folder.log, "stage finished", stage=name, **_cost(reports[name]))
        # What this stage has found, such as a hub, may change what the later ones need.
        planned = plan_job(job, job.survey()[1])
        if any(stage.is_guessing(name) for stage in job.stages):
            check_disk(job, planned)

    try:
        builds = Runner(job.stages, store, executor, reports, after_stage, wait).run()
    except BudgetError as error:  # It names what one phase needs, and the later ones may need more.
        check_memory(job, estimate_stages(job, job.survey()[1]).values(), error.needed_bytes)
        raise

    with job.runs.leaving() as is_last:
        store.commit(builds, is_last)
        dataset.commit(bundles.values())
        if is_last:
            store.tidy(only_copies(dataset, store))
            sweep(folder.bundles, store.builds)
        for name, path in bundles.items():
            if problem := bundle_problem(path, builds[name].fingerprint):
                raise HopmillError(
                    f"Another run has written {path} since this one did: {problem}. To keep both, "
                    "give one a --variant."
                )
            outdated_marker(path).unlink(missing_ok=True)
            folder.mark_finished()
    return builds


def _check_can_run(job: Job, store: Store, statuses: Mapping[str, StageStatus]) -> None:
    """Refuse, before any work, what would fail later or would take the place of an only copy."""
    kept = only_copies(job.dataset, store) if job.dataset.source is None else set()
    for stage in job.stages:
        status, old = statuses[stage.name], store.previous(stage.name)
        if status.state != "done" and not status.is_waiting:
            stage.check_can_run()
        # An earlier build can stay beside its replacement. An earlier bundle cannot.
        is_replaced = old is not None and old is not status.build and old.fingerprint in kept
        if is_replaced and (path := stage.bundle_path) and path.exists():
            raise InputError(
                f"{job.dataset.absent()}\nWithout them, {path} could not be made again, so it was "
                "not replaced. A run with --variant NAME leaves it alone."
            )


def _announce(job: Job, statuses: Mapping[str, StageStatus]) -> None:
    planned = plan_job(job, statuses)
    check_disk(job, planned)
    say(f"{job.dataset.folder.name}: needs {describe_cost(planned)}.")
    for name, status in statuses.items():
        if status.state != "done" and status.reasons:
            fate = "may be replaced" if status.is_waiting else "to be replaced"
            say(f"{name}: {fate}, as {'; '.join(status.reasons)}.")
        if status.state == "partial" and status.units_done:
            say(f"{name}: resuming after {status.units_done:,} of {status.units_total:,} units.")


def _cost(report: StageReport) -> dict[str, Any]:
    return {
        "units_run": len(report.fresh_units),
        "seconds": round(report.seconds, 3),
        "peak_memory_bytes": report.peak_memory_bytes,
    }


def _stage_fields(build: Build, report: StageReport) -> dict[str, Any]:
    return _cost(report) | {
        "units_reused": max(build.record.units_total - len(report.fresh_units), 0),
        "fingerprint": build.fingerprint,
        # The lists, such as block boundaries, are long and are for later stages.
        **{key: value for key, value in build.outcome.facts.items() if not isinstance(value, list)},
    }
