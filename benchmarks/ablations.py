"""The SEIGNN paper's ablations, as Markdown tables.

python -m benchmarks.ablations [--seeds N] GRAPH...

Each GRAPH is a folder in OGB's layout.
"""

import argparse
from itertools import product
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness import Command, conclude, one_thread_each, scratch

# The bundle's variant, and the setting coarse_trust.
COARSE = {"learned": ("with", "learned"), "trusted": ("with", 1), "none": ("without", 1)}


class Case(NamedTuple):
    coarse: str = "learned"
    sampler: str = "ppr"
    solver: str = "chebyshev"


BY_TRUST = [Case(coarse) for coarse in COARSE]
BY_SAMPLER = [
    Case(coarse, sampler)
    for sampler, coarse in product(("cluster", "neighbor", "full"), ("learned", "none"))
]
BY_SOLVER = [
    Case("trusted", solver=solver) for solver in ("chebyshev", "stochastic", "neumann", "iterative")
]


def train(root: Path, seeds: int, graph: str, case: Case) -> dict:
    variant, trust = COARSE[case.coarse]
    options = ["--dataset", graph, "--root", root, "--variant", variant, "--seeds", seeds]
    settings = f"sampler={case.sampler}", f"solver={case.solver}", f"coarse_trust={trust}"
    report = Command("trainer", "fit", *options, *(f"--set={s}" for s in settings)).finish().report
    if case in BY_TRUST:
        report |= Command("trainer", "evaluate", report["run"], "--by-degree").finish().report
    print(graph, *case, score(report), f"valid {100 * report['valid']:.1f}", flush=True)
    return report


def table(header: list[str], rows: list[list[str]]) -> None:
    lines = [header, ["---"] * len(header), *rows]
    print("\n" + "\n".join(f"| {' | '.join(line)} |" for line in lines), flush=True)


def score(report: dict) -> str:
    spread = f" ± {100 * report['test_deviation']:.1f}" if len(report["seeds"]) > 1 else ""
    return f"{100 * report['test']:.1f}{spread}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("graphs", type=Path, nargs="+")
    parser.add_argument("--seeds", type=int, default=5)
    arguments = parser.parse_args()
    graphs = {path.name: path for path in arguments.graphs}
    cases = dict.fromkeys([*BY_TRUST, *BY_SOLVER, *BY_SAMPLER])

    with scratch(needed_gb=2) as root, one_thread_each() as pool:
        for graph, variant in product(graphs, ("with", "without")):
            job = ["--dataset", graphs[graph], "--root", root, "--variant", variant]
            setting = f"coarsen.enabled={variant == 'with'}"
            Command("pipeline", "run", *job, "--stage", "ppr", "--set", setting).finish()
        jobs = product(graphs, cases)
        started = {key: pool.submit(train, root, arguments.seeds, *key) for key in jobs}
        found = {key: future.result() for key, future in started.items()}

    def scores(case: Case) -> list[str]:
        return [score(found[graph, case]) for graph in graphs]

    rows = [[case.sampler, case.coarse, *scores(case)] for case in BY_TRUST + BY_SAMPLER]
    table(["Sampler", "Coarse nodes", *graphs], rows)
    table(["Solver", *graphs], [[case.solver, *scores(case)] for case in BY_SOLVER])
    rows = []
    for graph, case in product(graphs, BY_TRUST):
        groups = found[graph, case]["by_degree"]
        cells = (f"{100 * g['test']:.1f} ({g['min_degree']}-{g['max_degree']})" for g in groups)
        rows.append([graph, case.coarse, *cells])
    table(["Graph", "Coarse nodes", "Lowest", "2nd", "3rd", "4th", "Highest"], rows)
    gaps = {g: found[g, Case()]["test"] - found[g, Case("none")]["test"] for g in graphs}
    conclude(
        {
            f"{graph}: coarse nodes cost at most half a point ({100 * gap:+.1f})": gap >= -0.005
            for graph, gap in gaps.items()
        }
    )


if __name__ == "__main__":
    main()
