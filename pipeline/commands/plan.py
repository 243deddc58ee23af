"""`pipeline plan`: what would run and why, and its cost, from the graph's counts alone."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from hopmill.files import free_bytes
from hopmill.sizes import format_bytes, format_duration
from pipeline.commands.status import describe_state, status_fields
from pipeline.engine.survey import StageStatus
from pipeline.job import Job, Request, choose_budget


def plan(request: Request) -> dict[str, Any]:
    job = Job(request, choose_budget(request, is_run=False))
    return plan_job(job, job.survey()[1])


def plan_job(job: Job, statuses: Mapping[str, StageStatus]) -> dict[str, Any]:
    """Raises if the budget is too small, naming one that is enough for every stage."""
    budget = job.budget
    estimates = {s.name: s.estimate() for s in job.stages if statuses[s.name].state != "done"}
    memories = [memory for estimate in estimates.values() for memory in estimate.memory]
    if memories:
        budget.workers_for(max(memories, key=lambda memory: budget.peak_bytes(memory, 1)))

    stages, disk_bytes = {}, 0
    for name, found in statuses.items():
        stages[name] = fields = status_fields(found)
        if (estimate := estimates.get(name)) is None:
            fields |= {"peak_memory_bytes": 0, "peak_disk_bytes": 0, "seconds": 0}
            continue
        workers = [budget.workers_for(memory) for memory in estimate.memory]
        units = found.units_total or estimate.units
        share_left = 1 - found.units_done / units
        fields |= {
            "units_total": units,
            "peak_memory_bytes": max(
                budget.peak_bytes(memory, count)
                for memory, count in zip(estimate.memory, workers, strict=True)
            ),
            "peak_disk_bytes": disk_bytes + int(share_left * estimate.peak_disk_bytes),
            "seconds": round(share_left * estimate.core_seconds / min(*workers, units), 1),
        }
        disk_bytes += int(share_left * estimate.final_disk_bytes)

    def over_stages(key: str) -> list[Any]:
        return [fields[key] for fields in stages.values()]

    return job.report(stages) | {
        "graph": asdict(job.context.shape) if estimates else None,
        "memory_budget_bytes": budget.memory_bytes,
        "workers": budget.workers,
        "peak_memory_bytes": max(budget.baseline_bytes, *over_stages("peak_memory_bytes")),
        "peak_disk_bytes": max(over_stages("peak_disk_bytes")),
        "free_disk_bytes": free_bytes(job.dataset.folder.path),
        "seconds": round(sum(over_stages("seconds")), 1),
    }


def describe_cost(report: dict[str, Any]) -> str:
    return (
        f"up to {format_bytes(report['peak_memory_bytes'])} of memory (budget "
        f"{format_bytes(report['memory_budget_bytes'])}, workers {report['workers']}), "
        f"{format_bytes(report['peak_disk_bytes'])} of disk "
        f"({format_bytes(report['free_disk_bytes'])} free)"
    )


def render(report: dict[str, Any]) -> str:
    lines = [f"{key} = {str(value).lower()}" for key, value in report["settings"].items()]
    lines += ["", f"{'stage':<22}{'units':>8}{'memory':>9}{'disk':>9}{'time':>9}  state"]
    for name, stage in report["stages"].items():
        costs = [
            f"{stage['units_total']:,}",
            format_bytes(stage["peak_memory_bytes"]),
            format_bytes(stage["peak_disk_bytes"]),
            format_duration(stage["seconds"]),
        ]
        units, memory, disk, time = ["-"] * 4 if stage["state"] == "done" else costs
        lines.append(f"{name:<22}{units:>8}{memory:>9}{disk:>9}{time:>9}  {describe_state(stage)}")
    if (graph := report["graph"]) is None:
        return "\n".join([*lines, "", "There is nothing to do."])
    return "\n".join(
        [
            *lines,
            "",
            f"{graph['nodes']:,} nodes, {graph['edges']:,} edges, {graph['features']:,} features.",
            f"A run needs {describe_cost(report)},",
            f"and takes roughly {format_duration(report['seconds'])}.",
        ]
    )
