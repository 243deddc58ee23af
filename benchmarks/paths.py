"""SEIGNN with default settings on 50 paths of 60 nodes, each marked with its class at one end.

python -m benchmarks.paths
"""

from itertools import product

from benchmarks.harness import Command, conclude, one_thread_each, scratch
from tests.support.graphs import paths_graph


def accuracy(root, classes: int, coarse: bool) -> float:
    raw = paths_graph(classes).write_csv(root / "raw" / f"paths-{classes}-{coarse}")
    job = ["--dataset", raw, "--root", root]
    settings = ["--set", "partition.parts=50", "--set", f"coarsen.enabled={coarse}"]
    Command("pipeline", "run", *job, "--stage", "ppr", *settings).finish()
    report = Command("trainer", "fit", *job).finish().report
    return report.get("test_accuracy", report["test"])  # With two classes, "test" is ROC-AUC.


def main() -> None:
    with scratch(needed_gb=1) as root, one_thread_each() as pool:
        cases = {
            case: pool.submit(accuracy, root, *case) for case in product((2, 5), (True, False))
        }
        targets = {}
        for (classes, coarse), training in cases.items():
            found, goal = (
                training.result(),
                "with, at least 95%" if coarse else "without, under 60%",
            )
            targets[f"{classes} classes, {goal}: {found:.1%}"] = (
                found >= 0.95 if coarse else found < 0.6
            )
        conclude(targets)


if __name__ == "__main__":
    main()
