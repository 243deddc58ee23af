"""Mean test scores of 3 seeds, with default settings, on five real graphs.

python -m benchmarks.accuracy FOLDER

FOLDER holds cora, citeseer, photo, tolokers and humloc, each in OGB's CSV layout.
"""

import argparse
from pathlib import Path

from benchmarks.harness import Command, conclude, one_thread_each, scratch

TARGETS = {
    # The tuned GCN's scores, from benchmarks.versus_gcn.
    "auto": {"photo": 95.1, "citeseer": 69.3, "cora": 81.3, "tolokers": 82.0, "humloc": 50.3},
    "seignn": {"photo": 95, "citeseer": 67, "cora": 80},
    "conv": {"photo": 94, "citeseer": 69, "cora": 79.5, "tolokers": 82, "humloc": 45},
    "attn": {"photo": 92, "citeseer": 68.5, "cora": 79.5, "tolokers": 82, "humloc": 40},
}


def train(root: Path, graph: str, model: str, target: float) -> tuple[str, bool]:
    options = ["--dataset", graph, "--root", root, "--model", model, "--seeds", 3]
    fit = Command("trainer", "fit", *options).finish()
    test, deviation = (100 * fit.report[key] for key in ("test", "test_deviation"))
    line = f"{graph}, {model}: {fit.report['metric']} {test:.2f} +/- {deviation:.2f}"
    return f"{line}, target {target}, in {fit.seconds:.0f} s", test >= target


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", choices=TARGETS, action="append", help="Default: all four.")
    options = parser.parse_args()
    folder, models = options.folder, options.model or TARGETS
    with scratch(needed_gb=2) as root, one_thread_each() as pool:
        for graph in TARGETS["conv"]:
            Command("pipeline", "run", "--dataset", folder / graph, "--root", root).finish()
        trainings = [
            pool.submit(train, root, graph, model, target)
            for model in models
            for graph, target in TARGETS[model].items()
        ]
        conclude(dict(training.result() for training in trainings))


if __name__ == "__main__":
    main()
