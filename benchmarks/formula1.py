"""A bare `trainer fit` on three real logs of events: Formula 1 results, with timed labels.

python -m benchmarks.formula1 FOLDER

FOLDER holds formula1-dnf, formula1-top3 and formula1-position.
"""

import argparse
from pathlib import Path

from benchmarks.first_answer import hopmill
from benchmarks.harness import conclude, one_thread_each, scratch

LEAST_ROC_AUC = {"dnf": 82, "top3": 91}
MOST_MAE = 2.7


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder, tasks = parser.parse_args().folder, [*LEAST_ROC_AUC, "position"]
    with scratch(needed_gb=1) as root, one_thread_each() as pool:
        found = pool.map(lambda task: hopmill(folder / f"formula1-{task}", root), tasks)
        results = dict(zip(tasks, found, strict=True))
    targets = {}
    for task, least in LEAST_ROC_AUC.items():
        test, valid = (100 * results[task][split] for split in ("test", "valid"))
        targets[f"{task}: ROC-AUC {test:.2f} (valid {valid:.2f}) is at least {least}"] = (
            test >= least
        )
    test, valid = (results["position"][f"{split}_mae"] for split in ("test", "valid"))
    targets[f"position: MAE {test:.3f} (valid {valid:.3f}) is at most {MOST_MAE}"] = (
        test <= MOST_MAE
    )
    conclude(targets)


if __name__ == "__main__":
    main()
