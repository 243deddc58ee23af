"""Epoch time and device memory on a GPU: a bundle of papers100M's size, and SEIGNN on products'.

python -m benchmarks.cuda [--device D]
"""

import argparse
from pathlib import Path

from benchmarks.harness import Command, conclude, papers_bundle, scratch

GB = 10**9


def fit(name: str, root: Path, bundle: Path, device: str, *settings: str) -> tuple[dict, int]:
    options = ["--bundle", bundle, "--root", root, "--device", device]
    report = Command("trainer", "fit", *options, *(f"--set={s}" for s in settings)).finish().report
    speed, hardware = report["speed"], report["hardware"]
    peak_bytes = hardware["peak_device_bytes"] or 0
    print(
        f"{name}, on {hardware['device']} in {speed['precision']}: "
        f"{speed['epoch_seconds']:.2f} s an epoch, {speed['waiting_share']:.0%} of it waiting "
        f"for data, {peak_bytes / GB:.1f} GB; test accuracy {report['test']:.3f}",
        flush=True,
    )
    return speed, peak_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    device = parser.parse_args().device
    with scratch(needed_gb=16) as root:
        bundle = papers_bundle(root)
        speed, peak_bytes = fit(
            "conv, streamed", root, bundle, device, "epochs=5", "loading=background"
        )
        fit("conv, kept on the device", root, bundle, device, "epochs=5", "loading=device")
        job = ["--dataset", "synthetic:products", "--root", root, "--stage", "ppr"]
        subgraphs = Command("pipeline", "run", *job).finish().report["bundles"]["subgraphs"]
        _, seignn_bytes = fit("seignn", root, subgraphs, device, "epochs=2", "scored_nodes=20000")
    conclude(
        {
            "a streamed epoch takes under 2 s": speed["epoch_seconds"] < 2,
            "it takes under 4 GB of the device": 0 < peak_bytes < 4 * GB,
            "it waits for data under 10% of the time": speed["waiting_share"] < 0.1,
            "SEIGNN takes under 10 GB of the device": 0 < seignn_bytes < 10 * GB,
        }
    )


if __name__ == "__main__":
    main()
