"""`pipeline run`."""

import time
from collections.abc import Mapping
from typing import Any

from hopmill import locks
from hopmill.layout import mark_outdated, outdated_marker
from hopmill.progress import say
from pipeline.commands.plan import describe_cost, plan_job
from pipeline.download import download
from pipeline.engine.budget import return_freed_memory
from pipeline.engine.bundles import sweep
from pipeline.engine.runner import Runner, StageReport
from pipeline.engine.survey import StageStatus
from pipeline.job import Job, Request, choose_budget


def run(request: Request) -> dict[str, Any]:
    started = time.monotonic()
    return_freed_memory()
    job = Job(request, choose_budget(request, is_run=True))
    if name := job.dataset.download_name:
        plan_job(job, job.survey()[1])  # A budget that is too small is refused before the wait.
        download(name, request.root)
        job = Job(request, job.budget)
    dataset, folder = job.dataset, job.dataset.folder
    if dataset.source is None:
        _ = dataset.contents  # Refuses a dataset that was never here, before making its folder.
    bundles = {stage.bundle_kind: stage for stage in job.stages if stage.bundle_kind}

    with locks.writing(folder.store):
        store, statuses = job.survey()
        if any(status.state != "done" for status in statuses.values()):
            _announce(job, statuses)
        _ = dataset.contents
        dataset.save_hashes()
        for kind, stage in bundles.items():
            if statuses[stage.name].state != "done" and folder.bundle(kind, job.variant).exists():
                mark_outdated(folder.bundle(kind, job.variant))

        reports = Runner(job.stages, store, job.budget).run()

        sweep(folder.bundles, store.fingerprints)
        for kind in bundles:
            outdated_marker(folder.bundle(kind, job.variant)).unlink(missing_ok=True)
            folder.mark_finished()

    return job.report({name: _stage_fields(report) for name, report in reports.items()}) | {
        "bundles": {kind: str(stage.bundle_path) for kind, stage in bundles.items()},
        "seconds": round(time.monotonic() - started, 3),
    }


def _announce(job: Job, statuses: Mapping[str, StageStatus]) -> None:
    planned = plan_job(job, statuses)
    say(f"{job.dataset.folder.name}: needs {describe_cost(planned)}.")
    if planned["peak_disk_bytes"] > planned["free_disk_bytes"]:
        say("Warning: the disk may fill. If it does, make room and repeat the command.")
    for name, status in statuses.items():
        if status.state != "done" and status.reasons:
            say(f"{name}: to be replaced, as {'; '.join(status.reasons)}.")
        if status.state == "partial":
            say(f"{name}: resuming after {status.units_done:,} of {status.units_total:,} units.")


def _stage_fields(report: StageReport) -> dict[str, Any]:
    facts = report.build.outcome.facts
    return {
        "units_run": report.units_run,
        "units_reused": report.units_reused,
        "seconds": round(report.seconds, 3),
        "fingerprint": report.build.fingerprint,
        # The lists, such as block boundaries, are long and are for later stages.
        **{key: value for key, value in facts.items() if not isinstance(value, list)},
    }
