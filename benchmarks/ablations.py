"""The SEIGNN paper's ablations, as Markdown tables.

python -m benchmarks.ablations GRAPH...

Each GRAPH is a folder in OGB's layout.
"""

import argparse
from itertools import product
from pathlib import Path

from benchmarks.harness import Command, one_thread_each, scratch

SEEDS = 3
SAMPLERS = ("ppr", "cluster", "neighbor", "full")
SOLVERS = ("stochastic", "neumann", "iterative")
COARSE = {"with": "true", "without": "false"}
DEFAULT = ("with", "ppr", "stochastic")


def train(root: Path, graph: str, case: tuple[str, str, str]) -> dict:
    coarse, sampler, solver = case
    options = ["--dataset", graph, "--root", root, "--variant", coarse, "--seeds", SEEDS]
    settings = ["--set", f"sampler={sampler}", "--set", f"solver={solver}"]
    fit = Command("trainer", "fit", *options, *settings).finish()
    report = fit.report | {"seconds": fit.seconds / SEEDS}
    if case[1:] == DEFAULT[1:]:
        report |= Command("trainer", "evaluate", report["run"], "--by-degree").finish().report
    return report


def table(header: list[str], rows: list[list[str]]) -> None:
    lines = [header, ["---"] * len(header), *rows]
    print("\n" + "\n".join(f"| {' | '.join(line)} |" for line in lines), flush=True)


def score(report: dict) -> str:
    return f"{100 * report['test']:.1f} ± {100 * report['test_deviation']:.1f}"


def cost(report: dict) -> str:
    epochs = sum(seed["epochs"] for seed in report["seeds"]) / len(report["seeds"])
    return f"{score(report)}, {report['seconds'] / epochs:.2f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("graphs", type=Path, nargs="+")
    graphs = {path.name: path for path in parser.parse_args().graphs}
    cases = [(coarse, sampler, DEFAULT[2]) for coarse, sampler in product(COARSE, SAMPLERS)]
    cases += [(*DEFAULT[:2], solver) for solver in SOLVERS[1:]]

    with scratch(needed_gb=2) as root, one_thread_each() as pool:
        for graph, (variant, enabled) in product(graphs, COARSE.items()):
            job = ["--dataset", graphs[graph], "--root", root, "--variant", variant]
            setting = f"coarsen.enabled={enabled}"
            Command("pipeline", "run", *job, "--stage", "ppr", "--set", setting).finish()
        started = {key: pool.submit(train, root, *key) for key in product(graphs, cases)}
        found = {key: future.result() for key, future in started.items()}

    rows = [[case[1], case[0], *(score(found[g, case]) for g in graphs)] for case in cases[:-2]]
    table(
        ["Sampler", "Coarse nodes", *graphs], sorted(rows, key=lambda row: SAMPLERS.index(row[0]))
    )
    rows = [[case[2], *(cost(found[g, case]) for g in graphs)] for case in (DEFAULT, *cases[-2:])]
    table(["Solver", *graphs], rows)
    rows = []
    for graph, coarse in product(graphs, COARSE):
        groups = found[graph, (coarse, *DEFAULT[1:])]["by_degree"]
        cells = (f"{100 * g['test']:.1f} ({g['min_degree']}-{g['max_degree']})" for g in groups)
        rows.append([graph, coarse, *cells])
    table(["Graph", "Coarse nodes", "Lowest", "2nd", "3rd", "4th", "Highest"], rows)


if __name__ == "__main__":
    main()
