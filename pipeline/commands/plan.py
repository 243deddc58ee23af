"""`pipeline plan`: what would run and why, and its cost, from the graph's counts alone."""

from collections.abc import Collection, Mapping
from dataclasses import asdict
from typing import Any

from hopmill.errors import InputError
from hopmill.files import allocated_bytes, check_free_disk, free_bytes, is_same_disk
from hopmill.sizes import format_bytes, format_duration
from hopmill.wording import aligned
from pipeline.commands.status import describe_state, status_fields
from pipeline.config import StoreSettings
from pipeline.download import expected_peak_bytes
from pipeline.engine.budget import Budget, BudgetError, Memory
from pipeline.engine.bundles import staging_path
from pipeline.engine.stage import Estimate, Stage
from pipeline.engine.survey import StageStatus
from pipeline.job import Job, Request, choose_budget
from pipeline.vanished import refusal

PLAN_HASHES_MEGABYTES = 2000
FILE_OVERHEAD_BYTES = 4096  # A record, or the end of a chunk, takes a whole block.
COSTS = ("files", "peak_memory_bytes", "peak_disk_bytes", "peak_scratch_bytes", "seconds")


def plan(request: Request) -> dict[str, Any]:
    job = Job(request, planning_budget(request))
    job.dataset.hashes.most_megabytes = PLAN_HASHES_MEGABYTES
    check_files(job)
    return plan_job(job, job.survey()[1])


def planning_budget(request: Request) -> Budget:
    if request.scheduler is None:
        return choose_budget(request, is_run=False)
    from pipeline.cluster.driver import Cluster

    with Cluster(request) as cluster:
        return cluster.budget


def estimate_stages(job: Job, statuses: Mapping[str, StageStatus]) -> dict[Stage, Estimate]:
    """Those that are not done."""
    done = {name: s.build for name, s in statuses.items() if s.build and s.state == "done"}
    return {stage: stage.estimate(done) for stage in job.stages if stage.name not in done}


def plan_job(job: Job, statuses: Mapping[str, StageStatus]) -> dict[str, Any]:
    """Raises if the budget is too small, naming one that is enough for every stage."""
    budget, estimates = job.budget, estimate_stages(job, statuses)
    check_memory(job, estimates.values())

    nothing = dict.fromkeys(COSTS, 0)
    stages = {name: status_fields(found) | nothing for name, found in statuses.items()}
    is_apart = job.scratch is not None and not is_same_disk(job.scratch, job.dataset.folder.path)
    disk_bytes = 0
    for stage, estimate in estimates.items():
        found = statuses[stage.name]
        workers = [budget.workers_for(memory) for memory in estimate.memory]
        units = found.units_total or estimate.units
        # What an earlier run has written is on the disk already.
        stored_bytes, scratch_bytes = _written_bytes(stage, found)
        peak_bytes, final_bytes = estimate.peak_disk_bytes, estimate.final_disk_bytes
        if is_apart:
            peak_bytes = final_bytes = estimate.result_bytes
        own_bytes = FILE_OVERHEAD_BYTES * estimate.files - stored_bytes
        own_bytes -= scratch_bytes * (not is_apart)
        stages[stage.name] |= {
            "units_total": units,
            "files": estimate.files,
            "workers": min(*workers, units),
            **estimate.details,
            "peak_memory_bytes": max(_most_memory(budget, each) for each in estimate.memory),
            "peak_disk_bytes": max(disk_bytes + own_bytes + peak_bytes, 0),
            "peak_scratch_bytes": is_apart * max(estimate.scratch_bytes - scratch_bytes, 0),
            "seconds": round(
                (1 - found.units_done / units) * estimate.core_seconds / min(*workers, units), 1
            ),
        }
        disk_bytes += own_bytes + final_bytes

    def over_stages(key: str) -> list[Any]:
        return [fields[key] for fields in stages.values()]

    stages_bytes, name = max(over_stages("peak_disk_bytes")), job.dataset.download_name
    peak_bytes = stages_bytes
    if name:
        peak_bytes = expected_peak_bytes(name, job.dataset.folder, stages_bytes)
    return job.report(stages) | {
        "graph": asdict(job.context.shape) if estimates else None,
        "memory_budget_bytes": budget.memory_bytes,
        "workers": budget.workers,
        "peak_memory_bytes": max(budget.baseline_bytes, *over_stages("peak_memory_bytes")),
        "peak_disk_bytes": peak_bytes,
        "stages_disk_bytes": stages_bytes,  # Without a download.
        "free_disk_bytes": free_bytes(job.dataset.folder.path),
        "peak_scratch_bytes": max(over_stages("peak_scratch_bytes")),
        "files": sum(over_stages("files")),
        "seconds": round(sum(over_stages("seconds")), 1),
    }


def _most_memory(budget: Budget, memory: Memory) -> int:
    """If the budget holds threads back, blocks that prove smaller may let more of them run."""
    return min(budget.peak_bytes(memory, budget.most_threads), budget.memory_bytes)


def _written_bytes(stage: Stage, found: StageStatus) -> tuple[int, int]:
    """In the dataset's folder, and on the scratch disk."""
    if found.build is None or found.state != "partial":
        return 0, 0
    stored_bytes, scratch_bytes = found.build.disk_bytes()
    if stage.bundle_path:
        stored_bytes += allocated_bytes(staging_path(stage.bundle_path, found.build.fingerprint))
    return stored_bytes, scratch_bytes


def store_settings(job: Job) -> StoreSettings:
    return job.context.config.section("store", StoreSettings)


def check_files(job: Job) -> None:
    if store_settings(job).check_files and (vanished := job.dataset.vanished):
        raise refusal(vanished, job.dataset.require_source().name)


def check_memory(job: Job, estimates: Collection[Estimate], found_bytes: int = 0) -> None:
    """Refuse a small budget, naming one that no later stage will refuse in turn.

    `found_bytes` is what a phase has proved to need, when that is more than was estimated.
    """
    budget = job.budget
    expected = [budget.peak_bytes(memory, 1) for each in estimates for memory in each.memory]
    worst = [budget.peak_bytes(memory, 1) for each in estimates for memory in each.worst_memory]
    if (needed_bytes := max([found_bytes, *expected])) <= budget.memory_bytes:
        return
    needed, safe = format_bytes(needed_bytes), format_bytes(max([needed_bytes, *worst]))
    advice = f"Even if a node is joined to all the others, a budget that works is --memory {safe}."
    if not found_bytes:
        advice += f" Without a large hub, which shows once csr has run, {needed} is enough."
    raise BudgetError(budget.memory_bytes, needed_bytes, None if safe == needed else advice)


def check_disk(job: Job, report: Mapping[str, Any]) -> None:
    if not store_settings(job).check_disk:
        return
    try:
        check_free_disk(job.dataset.folder.path, report["peak_disk_bytes"], "This run")
        if job.scratch is not None:
            check_free_disk(job.scratch, report["peak_scratch_bytes"], "This run's scratch")
    except InputError as error:
        raise InputError(
            f"{error} --scratch DIR moves the working data, and `pipeline clean` frees what is "
            "stale. To try it all the same, add --set store.check_disk=false."
        ) from error


def describe_cost(report: dict[str, Any]) -> str:
    scratch_bytes = report["peak_scratch_bytes"]
    return (
        f"up to {format_bytes(report['peak_memory_bytes'])} of memory (budget "
        f"{format_bytes(report['memory_budget_bytes'])}, workers {report['workers']}), "
        f"{format_bytes(report['peak_disk_bytes'])} of disk "
        f"({format_bytes(report['free_disk_bytes'])} free)"
        f"{f' and {format_bytes(scratch_bytes)} of scratch' if scratch_bytes else ''}"
    )


def render(report: dict[str, Any]) -> str:
    lines = [f"{key} = {str(value).lower()}" for key, value in report["settings"].items()]
    rows = [["stage", "units", "workers", "memory", "disk", "time", "state"]]
    for name, stage in report["stages"].items():
        costs = ["-"] * 5
        if stage["state"] != "done":
            costs = [f"{stage['units_total']:,}", str(stage["workers"])]
            costs += [format_bytes(stage[f"peak_{kind}_bytes"]) for kind in ("memory", "disk")]
            costs += [_rough_duration(stage["seconds"])]
        rows.append([name, *costs, describe_state(stage)])
    lines += ["", aligned(rows, "<>>>>><"), ""]
    if (graph := report["graph"]) is None:
        return "\n".join([*lines, "There is nothing to do."])
    lines.append(
        f"{graph['nodes']:,} nodes, {graph['edges']:,} edges, {graph['features']:,} features."
    )
    if columns := report["stages"].get("neighbor2seq", {}).get("slab_columns"):
        lines.append(f"The hops are computed {columns:,} columns at a time.")
    return "\n".join(
        [
            *lines,
            f"A run needs {describe_cost(report)},",
            f"writes about {report['files']:,} files, and takes roughly "
            f"{_rough_duration(report['seconds'])}.",
        ]
    )


def _rough_duration(seconds: float) -> str:
    """The estimate counts only the work, and starting even a tiny stage takes about a second."""
    return format_duration(max(seconds, 1))
