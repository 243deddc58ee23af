"""The commands' reports as text. With --json they are printed as they are."""

from typing import Any

from hopmill.sizes import format_bytes, format_duration
from hopmill.text_tables import table
from hopmill.wording import counted
from pipeline.download import DOWNLOAD_BYTES_PER_S
from pipeline.jobs.plan import describe_cost


def plan(report: dict[str, Any]) -> str:
    lines = [f"{key} = {str(value).lower()}" for key, value in report["settings"].items()]
    rows = [["stage", "units", "workers", "memory", "disk", "time", "state"]]
    for name, stage in report["stages"].items():
        costs = ["-"] * 5
        if stage["state"] != "done":
            costs = [f"{stage['units_total']:,}", str(stage["workers"])]
            costs += [format_bytes(stage[f"peak_{kind}_bytes"]) for kind in ("memory", "disk")]
            costs += [_rough_duration(stage["seconds"])]
        rows.append([name, *costs, _state(stage)])
    lines += ["", table(rows, "<>>>>><"), ""]
    if (graph := report["graph"]) is None:
        return "\n".join([*lines, "There is nothing to do."])
    lines.append(_graph(graph))
    hops = report["stages"].get("neighbor2seq", {})
    if columns := hops.get("slab_columns"):
        lines.append(f"The hops are computed {counted(columns, 'column')} at a time.")
    if lanes := hops.get("lanes"):
        lines.append(
            f"The {hops['timed_rows']:,} timed rows have {hops['timed_features']:,} features in "
            f"all, which take {counted(lanes, 'pass', 'passes')} over the edges."
        )
    before = {step: each for step, each in report["seconds_before_stages"].items() if each >= 1}
    if before:
        steps = ", ".join(f"{step} {format_duration(each)}" for step, each in before.items())
        lines.append(f"Before the stages: {steps}.")
    if "downloading" in before:
        lines.append(f"The download is taken to bring {DOWNLOAD_BYTES_PER_S / 1e6:.0f}MB a second.")
    return "\n".join(
        [
            *lines,
            f"A run needs {describe_cost(report)},",
            f"writes about {report['files']:,} files, and takes roughly "
            f"{_rough_duration(report['seconds'])}.",
        ]
    )


def _graph(counts: dict[str, int]) -> str:
    nodes, edges, features = (counted(counts[f"{n}s"], n) for n in ("node", "edge", "feature"))
    if counts["node_types"] > 1:
        nodes += f" of {counts['node_types']} types"
    if counts["relations"] > 1:
        edges += f" in {counts['relations']} relations"
    kinds = {"word_features": "of categories and text", "edge_statistics": "statistics of edges"}
    if made := [f"{counts[key]:,} {words}" for key, words in kinds.items() if counts[key]]:
        features += f" ({', '.join(made)})"
    return f"{nodes}, {edges}, {features}."


def _rough_duration(seconds: float) -> str:
    """The estimate counts only the work, and starting even a tiny stage takes about a second."""
    return format_duration(max(seconds, 1))


def status(report: dict[str, Any]) -> str:
    return table([[name, _state(stage)] for name, stage in report["stages"].items()], "<<")


def _state(stage: dict[str, Any]) -> str:
    text: str = stage["state"]
    if text == "partial":
        text += f", {stage['units_done']:,} of {stage['units_total']:,} units"
    return f"{text}: {'; '.join(stage['reasons'])}" if stage["reasons"] else text


def verify(report: dict[str, Any]) -> str:
    problems = report["problems"]
    lines = [f"{each['kind']}: {each['path']}. {each['detail']}".rstrip() for each in problems]
    checked = (
        f"Checked {counted(report['builds'], 'build')} and {counted(report['bundles'], 'bundle')}, "
        f"and recomputed {counted(report['rows_recomputed'], 'row')}"
    )
    if not problems and (skipped := ", ".join(report["not_recomputed"])):
        return f"{checked}. The checksums hold, but no row of {skipped} could be recomputed."
    if not problems:
        return f"{checked}: all is intact."
    return "\n".join(
        [*lines, f"{checked}. Repeat each `pipeline run`, with its own settings, to repair them."]
    )


def clean(report: dict[str, Any]) -> str:
    removed = f", and removed {', '.join(report['removed'])}" if report["removed"] else ""
    if removed and report["variant"]:
        removed += f" of the variant {report['variant']}"
    kept = [
        f"Kept {name}, of {format_bytes(size_bytes)}, which a run can resume. To remove it, add "
        "--unfinished."
        for name, size_bytes in report["unfinished"].items()
    ]
    if names := ", ".join(report["only_copies"]):
        kept.append(f"Kept all of {names}, which the raw files as they are now could not rebuild.")
    return "\n".join([f"Freed {format_bytes(report['freed_bytes'])}{removed}.", *kept])


def datasets(report: dict[str, Any]) -> str:
    rows = [["name", "nodes", "edges", "features", "state", "from"]]
    for name, fields in report["datasets"].items():
        counts = ("-" if fields[key] is None else f"{fields[key]:,}" for key in rows[0][1:4])
        rows.append([name, *counts, fields["state"], fields["from"]])
    return table(rows, "<>>><<")


AS_TEXT = {render.__name__: render for render in (plan, status, verify, clean, datasets)}
