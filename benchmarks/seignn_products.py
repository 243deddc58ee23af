"""One epoch of SEIGNN with its scoring, on a graph of products' size, against Hopmill 0.1.

python -m benchmarks.seignn_products

It takes that release from the clone's history.
"""

import subprocess
from pathlib import Path

from benchmarks.harness import Command, Finished, conclude, scratch

DATASET = "synthetic:products"
RELEASE = "8dc12bc"
BRIEFLY = ["--set=epochs=1", "--set=scored_nodes=20000"]


def fit(name: str, source: Path, root: Path, *settings: str) -> Finished:
    job, in_source = ["--dataset", DATASET, "--root", root], ["env", "-C", str(source)]
    Command("pipeline", "run", *job, "--stage", "ppr", through=in_source).finish()
    options = [*job, "--model", "seignn", "--device", "cpu", *BRIEFLY, *settings]
    done = Command("trainer", "fit", *options, through=in_source).finish()
    print(
        f"{name}, in {done.report['speed']['precision']}: {done.seconds:.0f} s, peak "
        f"{done.peak_bytes / 1e9:.1f} GB, valid accuracy {100 * done.report['valid']:.1f}",
        flush=True,
    )
    return done


def main() -> None:
    with scratch(needed_gb=16) as root:
        (release := root / "source").mkdir()
        archive = subprocess.check_output(["git", "archive", RELEASE])
        subprocess.run(["tar", "-x", "-C", release], input=archive, check=True)
        now = fit("Now", Path.cwd(), root / "now")
        fit("Now", Path.cwd(), root / "now", "--set=precision=float32")
        then = fit("Hopmill 0.1", release, root / "then")
    ratio, loss = then.seconds / now.seconds, then.report["valid"] - now.report["valid"]
    conclude(
        {
            f"{ratio:.1f} times as fast, of at least 3": ratio >= 3,
            "it validates within a point": loss <= 0.01,
        }
    )


if __name__ == "__main__":
    main()
