"""What label hops add to `mlp`, with a graph's true labels and with the same labels shuffled.

python -m benchmarks.shuffled_labels GRAPH

GRAPH is in OGB's CSV layout, with one label a node. Shuffled labels say nothing of one another, so
any gain from them would be a node's own label, leaking.
"""

import argparse
import shutil
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.harness import Command, conclude, scratch

SEEDS, EPOCHS = 5, 10
NOISE = 1.0  # In points of accuracy.


def accuracies(root: Path, raw: Path, label_hops: int) -> np.ndarray:
    """Of the training and the test nodes, as means over the seeds."""
    labels = pd.read_csv(raw / "raw" / "node-label.csv.gz", header=None)[0]
    splits = [
        pd.read_csv(next(raw.glob(f"split/*/{n}.*")), header=None)[0] for n in ("train", "test")
    ]
    found = []
    for seed in range(SEEDS):
        settings = [f"--set=label_hops={label_hops}", f"--set=epochs={EPOCHS}", f"--seed={seed}"]
        Command("trainer", "fit", "--root", root, "--model", "mlp", *settings).finish()
        Command(
            "trainer", "predict", "--root", root, "--output", root / "out.csv", as_json=False
        ).finish()
        predicted = pd.read_csv(root / "out.csv", index_col="id")["prediction"]
        found.append([100 * (predicted[nodes] == labels[nodes]).mean() for nodes in splits])
    return np.mean(found, axis=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("graph", type=Path)
    graph, gains = parser.parse_args().graph, {}
    with scratch(needed_gb=1) as root:
        for name in ("true", "shuffled"):
            raw = shutil.copytree(graph, root / "raw" / name, copy_function=shutil.copyfile)
            if name == "shuffled":
                labels = pd.read_csv(path := raw / "raw" / "node-label.csv.gz", header=None)
                labels.sample(frac=1, random_state=0).to_csv(path, header=False, index=False)
            job = ["--dataset", raw, "--root", root, "--stage", "neighbor2seq"]
            Command("pipeline", "run", *job, "--set", "neighbor2seq.label_hops=3").finish()
            without, with_labels = (accuracies(root, raw, hops) for hops in (0, 3))
            print(
                f"{name}, train and test: {without.round(1)} without, {with_labels.round(1)} with"
            )
            gains[name] = with_labels - without
    conclude(
        {
            "true labels gain on the test nodes": gains["true"][1] > NOISE,
            "shuffled ones gain nothing, on the training nodes either": gains["shuffled"].max()
            < NOISE,
        }
    )


if __name__ == "__main__":
    main()
