"""`pipeline plan`: what would run and why, and its cost, from the graph's counts alone."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from hopmill.errors import InputError
from hopmill.files import allocated_bytes, check_free_disk, free_bytes, is_same_disk
from hopmill.sizes import format_bytes
from pipeline.download import expected_cost
from pipeline.engine.budget import BudgetError
from pipeline.engine.bundle_plan import staging_path
from pipeline.engine.forecast import Cost, Forecast
from pipeline.engine.stage import Stage
from pipeline.engine.survey import StageStatus
from pipeline.jobs.job import Job, Request, Statuses, choose_budget
from pipeline.jobs.status import status_fields
from pipeline.stages.ingested import COUNTS, Ingested

PLAN_HASHES_MEGABYTES = 2000
FILE_OVERHEAD_BYTES = 4096  # A record, or the end of a chunk, takes a whole block.
COSTS = ("files", "peak_memory_bytes", "peak_disk_bytes", "peak_scratch_bytes", "seconds")


def plan(request: Request) -> dict[str, Any]:
    if request.scheduler is None:
        budget = choose_budget(request, is_run=False)
    else:
        from pipeline.cluster.driver import Cluster

        with Cluster(request) as cluster:
            budget = cluster.budget
    job = Job(request, budget)
    job.dataset.hashes.most_megabytes = PLAN_HASHES_MEGABYTES
    job.check_files()
    report, graph = plan_job(job, statuses := job.survey()), None
    if any(status.state != "done" for status in statuses.values()):
        made, counts = statuses["ingest"].build, report["stages"]["ingest"]
        if made and statuses["ingest"].state == "done":
            counts = Ingested.of(made).counts
        graph = asdict(job.dataset.shape) | {key: counts[key] for key in COUNTS}
    return report | {"graph": graph}


def forecast(job: Job, statuses: Statuses, worst: bool = False) -> dict[str, Cost]:
    """Of the stages that are not done."""
    known = {name: s.build for name, s in statuses.items() if s.build and s.build.record.outcome}
    ahead = Forecast(job.spares, known, job.budget.processes, worst)
    return {s.build_name: ahead.of(s) for s in job.stages if statuses[s.build_name].state != "done"}


def plan_job(job: Job, statuses: Statuses) -> dict[str, Any]:
    """Raises if the budget is too small, naming one that is enough for every stage.

    If the disk is too small for the quickest plan, the job is changed to one that needs less.
    """
    planned = _planned(job, statuses)
    if planned["peak_disk_bytes"] > planned["free_disk_bytes"] and not job.disk.is_short:
        job.disk.is_short = True
        return _planned(job, statuses)
    return planned


def _planned(job: Job, statuses: Statuses) -> dict[str, Any]:
    budget, costs, folder = job.budget, forecast(job, statuses), job.dataset.folder
    if _minimum_bytes(job, costs) > budget.memory_bytes:
        raise budget_refusal(job, statuses)

    stages = {name: status_fields(s) | dict.fromkeys(COSTS, 0) for name, s in statuses.items()}
    is_apart = job.scratch is not None and not is_same_disk(job.scratch, folder.path)
    written_bytes = 0  # What earlier runs have left is on the disk already.
    for stage in (stage for stage in job.stages if stage.build_name in costs):
        status, cost = statuses[stage.build_name], costs[stage.build_name]
        units = max(status.units_total or cost.units, 1)
        workers = min(units, budget.workers, *map(budget.workers_for, cost.memory))
        cores = min(units, workers * budget.processes)
        in_folder, in_scratch = _written_bytes(stage, status)
        written_bytes += in_folder + (0 if is_apart else in_scratch)
        disk_bytes = cost.peaks["kept_bytes" if is_apart else "all_bytes"]
        disk_bytes += FILE_OVERHEAD_BYTES * cost.peaks["files"]
        # If the budget holds threads back, blocks that prove smaller may let more of them run.
        peaks = (budget.peak_bytes(memory, budget.most_threads) for memory in cost.memory)
        stages[stage.build_name] |= {
            "units_total": units,
            "files": cost.peaks["files"],
            "workers": workers,
            **cost.notes,
            "peak_memory_bytes": min(max(peaks, default=0), budget.memory_bytes),
            "peak_disk_bytes": max(disk_bytes - written_bytes, 0),
            "peak_scratch_bytes": max(cost.peaks["scratch_bytes"] - in_scratch, 0) * is_apart,
            "seconds": round((1 - status.units_done / units) * cost.seconds(cores), 1),
        }

    most = {key: max(fields[key] for fields in stages.values()) for key in COSTS}
    peak_bytes = most["peak_disk_bytes"]
    before = {"hashing": job.dataset.hashes.seconds_left(job.dataset.raw_files)}
    if name := job.dataset.download_name:
        peak_bytes, before = expected_cost(name, folder, peak_bytes)
    seconds = sum(before.values()) + sum(fields["seconds"] for fields in stages.values())
    return job.report(stages) | {
        **most,
        "memory_budget_bytes": budget.memory_bytes,
        "workers": budget.workers,
        "peak_memory_bytes": max(budget.baseline_bytes, most["peak_memory_bytes"]),
        "peak_disk_bytes": peak_bytes,
        "stages_disk_bytes": most["peak_disk_bytes"],  # Without a download.
        "free_disk_bytes": free_bytes(folder.path),
        "seconds": round(seconds, 1),
        "seconds_before_stages": {step: round(each, 1) for step, each in before.items()},
    }


def _written_bytes(stage: Stage[Any], status: StageStatus) -> tuple[int, int]:
    """In the dataset's folder, and on the scratch disk."""
    if status.build is None or status.state != "partial":
        return 0, 0
    in_folder, in_scratch = status.build.disk_bytes()
    if stage.bundle_path:
        in_folder += allocated_bytes(staging_path(stage.bundle_path, status.build.fingerprint))
    return in_folder, in_scratch


def _minimum_bytes(job: Job, costs: Mapping[str, Cost]) -> int:
    every = (memory for cost in costs.values() for memory in cost.memory)
    return max((job.budget.peak_bytes(memory, 1) for memory in every), default=0)


def budget_refusal(job: Job, statuses: Statuses, found_bytes: int = 0) -> BudgetError:
    """It names a budget that no later stage will refuse in turn.

    `found_bytes` is what a phase has proved to need, when that is more than was forecast.
    """
    needed_bytes = max(found_bytes, _minimum_bytes(job, forecast(job, statuses)))
    worst_bytes = max(needed_bytes, _minimum_bytes(job, forecast(job, statuses, worst=True)))
    needed, safe = format_bytes(needed_bytes), format_bytes(worst_bytes)
    advice = f"Even if a node is joined to all the others, a budget that works is --memory {safe}."
    if not found_bytes:
        advice += f" Without a large hub, which shows once csr has run, {needed} is enough."
    return BudgetError(job.budget.memory_bytes, needed_bytes, None if safe == needed else advice)


def check_disk(job: Job, planned: Mapping[str, Any]) -> None:
    if not job.config.store.check_disk:
        return
    try:
        check_free_disk(job.dataset.folder.path, planned["peak_disk_bytes"], "This run")
        if job.scratch is not None:
            check_free_disk(job.scratch, planned["peak_scratch_bytes"], "This run's scratch")
    except InputError as error:
        raise InputError(
            f"{error} --scratch DIR moves the working data, and `pipeline clean` frees what is "
            "stale. To try it all the same, add --set store.check_disk=false."
        ) from error


def describe_cost(planned: Mapping[str, Any]) -> str:
    scratch_bytes = planned["peak_scratch_bytes"]
    return (
        f"up to {format_bytes(planned['peak_memory_bytes'])} of memory (budget "
        f"{format_bytes(planned['memory_budget_bytes'])}, workers {planned['workers']}), "
        f"{format_bytes(planned['peak_disk_bytes'])} of disk "
        f"({format_bytes(planned['free_disk_bytes'])} free)"
        f"{f' and {format_bytes(scratch_bytes)} of scratch' if scratch_bytes else ''}"
    )
