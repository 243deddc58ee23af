"""From a tenth of ogbn-products' size to ten times it: time, memory, and how the plan did.

python -m benchmarks.scaling    # also draws docs/scaling.svg
"""

import shutil
from pathlib import Path

from benchmarks.harness import Command, conclude, scratch, watching_disk

NODES, EDGES, COLUMNS = 2_449_029, 61_859_140, 32
STAGES = ("ingest", "csr", "neighbor2seq")
# Nodes and edges as multiples of ogbn-products', and the budget.
SIZES = [(0.1, 0.1, "4GB"), (1, 1, "4GB"), (10, 10, "4GB")]
OTHERS = [(1, 4, "4GB"), (1, 1, "650MB")]
PLOT = Path(__file__).parents[1] / "docs" / "scaling.svg"


def measure(root: Path, node_times: float, edge_times: float, memory: str) -> dict:
    nodes, edges = round(node_times * NODES), round(edge_times * EDGES)
    graph = (
        f"synthetic:products,nodes={nodes},edges={edges},features={COLUMNS},targets={nodes // 10}"
    )
    job = ["--dataset", graph, "--root", root, "--stage", STAGES[-1], "--memory", memory]
    planned = Command("pipeline", "plan", *job).finish().report
    with watching_disk(root, shutil.disk_usage(root).free) as used:
        done = Command("pipeline", "run", *job).finish()
    shutil.rmtree(next(root.iterdir()))
    found = {
        "edges": edges,
        "ns": {name: 1e9 * done.report["stages"][name]["seconds"] / edges for name in STAGES},
        "memory": done.peak_bytes,
        "budget": planned["memory_budget_bytes"],
        "memory ratio": planned["peak_memory_bytes"] / done.peak_bytes,
        "disk ratio": planned["peak_disk_bytes"] / max(*used, 1),
    }
    times = ", ".join(f"{name} {ns:.0f} ({ns / COLUMNS:.2f})" for name, ns in found["ns"].items())
    print(
        f"{nodes:,} nodes, {edges:,} edges, {memory}: ns an edge (and column) {times}; "
        f"{done.peak_bytes / 1e6:.0f} MB, {max(used) / 1e9:.2f} GB of disk; plan over peak "
        f"{found['memory ratio']:.2f} and {found['disk ratio']:.2f}",
        flush=True,
    )
    return found


def draw(sizes: list[dict]) -> None:
    from matplotlib import rcParams
    from matplotlib.figure import Figure

    rcParams["svg.fonttype"] = "none"
    figure = Figure(figsize=(8, 3), layout="constrained")
    times, memory = figure.subplots(1, 2)
    edges = [size["edges"] for size in sizes]
    for name in STAGES:
        times.plot(edges, [size["ns"][name] for size in sizes], "o-", label=name)
    peaks = [size["memory"] / 1e9 for size in sizes]
    memory.plot(edges, [size["budget"] / 1e9 for size in sizes], ":", color="grey", label="budget")
    memory.plot(
        edges,
        [p * s["memory ratio"] for p, s in zip(peaks, sizes, strict=True)],
        "o--",
        label="plan",
    )
    memory.plot(edges, peaks, "o-", label="measured")
    for axes, label in ((times, "ns for each edge"), (memory, "peak memory, GB")):
        axes.set(xscale="log", xlabel=f"edges (synthetic, {COLUMNS} columns)", ylabel=label, ylim=0)
        axes.legend(frameon=False)
    figure.savefig(PLOT, metadata={"Date": None, "Creator": None})


def main() -> None:
    with scratch(needed_gb=25) as root:
        measure(root, 0.001, 0.001, "4GB")  # Compiles.
        every = [measure(root, *case) for case in SIZES + OTHERS]
    draw(every[: len(SIZES)])
    growth = every[3]["memory"] / every[1]["memory"]
    memories, disks = (
        [round(each[key], 2) for each in every] for key in ("memory ratio", "disk ratio")
    )
    conclude(
        {
            "inside each budget": all(each["memory"] <= each["budget"] for each in every),
            f"four times the edges, about the same memory: {growth:.2f}": growth <= 1.1,
            f"planned memory 1 to 1.5 times the peak: {memories}": all(
                1 <= r <= 1.5 for r in memories
            ),
            f"planned disk within 20%: {disks}": all(abs(ratio - 1) <= 0.2 for ratio in disks),
        }
    )


if __name__ == "__main__":
    main()
