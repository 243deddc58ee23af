"""The size and the error of float16 hops, beside float32, on a synthetic graph of arxiv's size.

python -m benchmarks.float16
"""

import numpy as np

from benchmarks.harness import Command, conclude, scratch
from hopmill.bundle import Bundle

HOPS = 6


def main() -> None:
    with scratch(needed_gb=3) as root:
        bundles, scores = [], []
        for dtype in ("float32", "float16"):
            job = ["--dataset", "synthetic:arxiv", "--root", root, "--variant", dtype]
            chosen = ["--set", f"neighbor2seq.dtype={dtype}", "--set", f"neighbor2seq.hops={HOPS}"]
            report = (
                Command("pipeline", "run", *job, *chosen, "--stage", "neighbor2seq").finish().report
            )
            bundles.append(Bundle(root / report["bundles"]["hops"]))
            quick = ["--set", "epochs=1", "--set", "scored_nodes=10000"]
            scores.append(Command("trainer", "fit", *job, *quick).finish().report["test"])
        full, half = (sum(f.size_bytes for f in each.manifest.files.values()) for each in bundles)
        rows, worst = np.arange(len(bundles[0].array("split"))), 0.0
        for hop in range(HOPS + 1):
            exact, rounded = (bundle.hop_reader(f"hop_{hop}")(rows) for bundle in bundles)
            worst = max(worst, (abs(rounded - exact).max(axis=1) / abs(exact).max(axis=1)).max())
    print(
        f"largest value {abs(exact).max():.1e}; test accuracy {scores[0]:.4f} and {scores[1]:.4f}"
    )
    conclude(
        {
            f"about half the size: {half / full:.3f}": half / full < 0.52,
            f"error at most 2^-11 of its row's largest value: {worst:.2e}": worst <= 2**-11,
        }
    )


if __name__ == "__main__":
    main()
