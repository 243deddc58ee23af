"""A bare `trainer fit` on eight real folders of tables, beside a model built by hand.

python -m benchmarks.first_answer FOLDER

FOLDER holds arxiv, freebase, abstracts, tolokers, bitcoin-otc, weibo, counties and movies. With
--time, it instead times the whole job, from the files to the predictions, on two of them.
"""

import argparse
from pathlib import Path
from statistics import fmean

from benchmarks.harness import Command, conclude, one_thread_each, scratch

SEEDS = 3
# An earlier model of the same kind, in percent. The peer counts as this, where it does worse.
RECORDED = {
    "arxiv": 68.3,
    "movies": 60.2,
    "abstracts": 88.5,
    "tolokers": 84.9,
    "counties": 73.0,
    "weibo": 99.4,
    "freebase": 62.1,
    "bitcoin-otc": 99.4,
}
LEAST_LEAD = 1.5
MOST_SECONDS = {"tolokers": 60, "arxiv": 300}


def hopmill(folder: Path, root: Path) -> dict:
    Command(
        "pipeline", "run", "--dataset", folder, "--root", root, "--stage", "neighbor2seq"
    ).finish()
    fit = Command("trainer", "fit", "--dataset", folder.name, "--root", root, "--seeds", SEEDS)
    return fit.finish().report


def by_hand(folder: Path) -> tuple[float, str]:
    def run(seed: int) -> dict:
        return Command("benchmarks.by_hand", folder, seed, as_json=False).finish().report

    # Label propagation draws no random numbers.
    first = run(0)
    others = [] if first["model"] == "propagation" else map(run, range(1, SEEDS))
    return 100 * fmean(each["test"] for each in (first, *others)), first["model"]


def compare(folder: Path, root: Path) -> dict[str, bool]:
    leads, targets = [], {}
    with one_thread_each() as pool:
        ours = {graph: pool.submit(hopmill, folder / graph, root) for graph in RECORDED}
        peers = {graph: pool.submit(by_hand, folder / graph) for graph in RECORDED}
        for graph, recorded in RECORDED.items():
            result, (peer, model) = ours[graph].result(), peers[graph].result()
            test, (low, high) = 100 * result["test"], result["test_interval"]
            error, no_graph = 100 * (high - low) / 3.92, result["baselines"]["no_graph"]["test"]
            leads.append(test - max(peer, recorded))
            line = (
                f"{graph}: {result['metric']} {test:.2f} +/- {100 * result['test_deviation']:.2f} "
                f"(valid {100 * result['valid']:.2f}, no graph {100 * no_graph:.2f}) is at most "
                f"its standard error, {error:.2f}, below {model}'s {peer:.2f} and the "
                f"recorded {recorded}"
            )
            targets[line] = leads[-1] >= -error
    line = f"the mean lead, {fmean(leads):.2f} points, is at least {LEAST_LEAD}"
    return targets | {line: fmean(leads) >= LEAST_LEAD}


def time_jobs(folder: Path, root: Path) -> dict[str, bool]:
    targets, output = {}, root / "scores.parquet"
    for graph, most in MOST_SECONDS.items():
        commands = [
            ("pipeline", "run", "--dataset", folder / graph),
            ("trainer", "fit"),
            ("trainer", "predict", "--output", output),
            ("trainer", "predict", "--output", output, "--explain"),
        ]
        steps = [Command(*each, "--root", root, as_json=False).finish() for each in commands]
        run, fit, predict, explain = (step.seconds for step in steps)
        peak_gb = max(step.peak_bytes for step in steps) / 1e9
        line = (
            f"{graph}: run {run:.0f} s, fit {fit:.0f} s and predict {predict:.0f} s take under "
            f"{most} s (--explain: {explain:.0f} s; peak {peak_gb:.1f} GB)"
        )
        targets[line] = run + fit + predict < most
    return targets


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--time", action="store_true")
    options = parser.parse_args()
    with scratch(needed_gb=2) as root:
        conclude((time_jobs if options.time else compare)(options.folder, root))


if __name__ == "__main__":
    main()
