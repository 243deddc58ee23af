"""Time and peak memory of partition, coarsen, ppr and one epoch of SEIGNN.

python -m benchmarks.seignn_products
"""

from benchmarks.harness import Command, Finished, conclude, scratch

DATASET = "synthetic:products"
SCORED_NODES = 20_000


def show(name: str, result: Finished) -> None:
    print(f"{name}: {result.seconds:.1f} s, peak {result.peak_bytes / 1e6:.0f} MB", flush=True)


def main() -> None:
    with scratch(needed_gb=8) as root:
        job = ["--dataset", DATASET, "--root", root]
        for stage in ("csr", "partition", "coarsen", "ppr"):
            show(
                stage,
                Command("pipeline", "run", *job, "--stage", stage, "--memory", "2GB").finish(),
            )
        settings = ["--set", "epochs=1", "--set", f"scored_nodes={SCORED_NODES}"]
        fit = Command("trainer", "fit", *job, "--model", "seignn", *settings).finish()
        show("one epoch, and scoring", fit)
        test = fit.report["test"]
        conclude({f"test accuracy {test:.3f}, far above chance": test > 0.5})


if __name__ == "__main__":
    main()
