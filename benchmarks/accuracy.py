"""Mean test scores of 3 seeds, with default settings, on five real graphs.

python -m benchmarks.accuracy FOLDER

FOLDER holds cora, citeseer, photo, tolokers and humloc, each in OGB's CSV layout.
"""

import argparse
from pathlib import Path

from benchmarks.harness import Command, conclude, scratch

TARGETS = {
    "cora": {"conv": 79.5, "attn": 79.5},
    "citeseer": {"conv": 69, "attn": 68.5},
    "photo": {"conv": 94, "attn": 92},
    "tolokers": {"conv": 82, "attn": 82},
    "humloc": {"conv": 45, "attn": 40},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder, results = parser.parse_args().folder, {}
    with scratch(needed_gb=2) as root:
        for name, targets in TARGETS.items():
            Command("pipeline", "run", "--dataset", folder / name, "--root", root).finish()
            for model, target in targets.items():
                options = ["--dataset", name, "--root", root, "--model", model, "--seeds", 3]
                fit = Command("trainer", "fit", *options).finish()
                test, deviation = (100 * fit.report[key] for key in ("test", "test_deviation"))
                line = f"{name}, {model}: {fit.report['metric']} {test:.1f} +/- {deviation:.1f}"
                results[f"{line}, target {target}, in {fit.seconds:.0f} s"] = test >= target
    conclude(results)


if __name__ == "__main__":
    main()
