"""One epoch on a synthetic bundle that is larger than the memory, against one that fits in it.

python -m benchmarks.larger_than_memory
"""

from pathlib import Path

from benchmarks.harness import Command, conclude, scratch
from hopmill.bundle import Bundle, Split
from hopmill.limits import memory_limit_bytes

ROW_BYTES = 4 * 128 * 4  # Hops 0 to 3 of 128 columns.
SHARES_OF_MEMORY = 0.1, 1.4  # With the second, the training rows alone are more than it.
BRIEFLY = ["--set=epochs=1", "--set=scored_nodes=100000"]


def rows_per_second(share: float) -> float:
    rows = int(share * memory_limit_bytes() / ROW_BYTES)
    with scratch(needed_gb=int(1.5 * rows * ROW_BYTES / 1e9)) as root:
        dataset = f"synthetic:papers100M,nodes={rows},targets={rows},edges={2 * rows}"
        job = ["--dataset", dataset, "--root", root]
        built = Command("pipeline", "run", *job, "--stage", "neighbor2seq").finish().report
        num_train = len(Bundle(Path(built["bundles"]["hops"])).labelled_rows(Split.TRAIN))
        fit = Command("trainer", "fit", *job, "--device", "cpu", *BRIEFLY).finish()
    speed = fit.report["speed"]
    rate = num_train / speed["epoch_seconds"]
    print(
        f"{rows * ROW_BYTES / 1e9:.1f} GB: {fit.seconds:.0f} s in all, an epoch in "
        f"{speed['epoch_seconds']:.0f} s at {rate:,.0f} rows/s, {speed['waiting_share']:.0%} of it "
        f"waiting for data; valid accuracy {100 * fit.report['valid']:.1f}",
        flush=True,
    )
    return rate


def main() -> None:
    cached, from_disk = map(rows_per_second, SHARES_OF_MEMORY)
    ratio = from_disk / cached
    conclude({f"it trains at {ratio:.2f} of the cached pace, of at least 0.5": ratio >= 0.5})


if __name__ == "__main__":
    main()
