"""`pipeline status`."""

from typing import Any

from pipeline.engine.survey import StageStatus
from pipeline.jobs.job import Job, Request, choose_budget


def status(request: Request) -> dict[str, Any]:
    job = Job(request, choose_budget(request, is_run=False))
    stages = {name: status_fields(found) for name, found in job.survey().items()}
    stages["ingest"]["reasons"] += [f"{each.path} is missing" for each in job.dataset.vanished]
    return job.report(stages)


def status_fields(found: StageStatus) -> dict[str, Any]:
    return {
        "state": found.state,
        "units_done": found.units_done,
        "units_total": found.units_total,
        "reasons": list(found.reasons),
    }
