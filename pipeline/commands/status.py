"""`pipeline status`."""

from typing import Any

from pipeline.engine.survey import StageStatus
from pipeline.job import Job, Request, choose_budget


def status(request: Request) -> dict[str, Any]:
    job = Job(request, choose_budget(request, is_run=False))
    _, statuses = job.survey()
    stages = {name: status_fields(found) for name, found in statuses.items()}
    stages["ingest"]["reasons"] += [f"{each.path} is missing" for each in job.dataset.vanished]
    return job.report(stages)


def status_fields(found: StageStatus) -> dict[str, Any]:
    return {
        "state": found.state,
        "units_done": found.units_done,
        "units_total": found.units_total,
        "reasons": list(found.reasons),
    }


def describe_state(stage: dict[str, Any]) -> str:
    text: str = stage["state"]
    if text == "partial":
        text += f", {stage['units_done']:,} of {stage['units_total']:,} units"
    return f"{text}: {'; '.join(stage['reasons'])}" if stage["reasons"] else text


def render(report: dict[str, Any]) -> str:
    width = max(map(len, report["stages"]))
    return "\n".join(
        f"{name:<{width}}  {describe_state(stage)}" for name, stage in report["stages"].items()
    )
