"""The whole pipeline under --memory 1GB: undisturbed, and killed in the middle of each stage.

python -m benchmarks.budget_and_kills
"""

import filecmp
import os
import signal
import time
from pathlib import Path

from benchmarks.harness import PRODUCTS, Command, conclude, scratch

BUDGET_BYTES = 10**9
STAGES = ("ingest", "csr", "neighbor2seq")


def pipeline(command: str, root: Path, stage: str = STAGES[-1]) -> Command:
    job = ["--dataset", PRODUCTS, "--name", "graph", "--root", root, "--memory", BUDGET_BYTES]
    return Command("pipeline", command, *job, "--stage", stage)


def receipts(root: Path, stage: str) -> dict[str, int]:
    paths = (root / "graph" / "store" / stage / "receipts").glob("[!.]*")
    return {path.name: path.stat().st_mtime_ns for path in paths}


def main() -> None:
    with scratch(needed_gb=20) as folder:
        calm, killed = folder / "calm", folder / "killed"
        peaks, units, kept = [], {}, {}
        for stage in STAGES:
            result = pipeline("run", calm, stage).finish()
            units[stage] = result.report["stages"][stage]["units_run"]
            peaks.append(result.peak_bytes)
            print(f"{stage}: {result.seconds:.1f} s, peak {result.peak_bytes / 1e6:.0f} MB")

        for stage in STAGES:
            command = pipeline("run", killed)
            while len(receipts(killed, stage)) < units[stage] // 2:
                time.sleep(0.02)
            os.kill(command.process.pid, signal.SIGKILL)
            peaks.append(command.finish().peak_bytes)
            status = pipeline("status", killed).finish().report["stages"][stage]
            assert status["state"] == "partial"
            kept[stage] = receipts(killed, stage)
            print(f"{stage}: killed after {status['units_done']} of {status['units_total']} units")
        peaks.append(pipeline("run", killed).finish().peak_bytes)
        print(f"highest peak of all runs: {max(peaks) / 1e6:.0f} MB")

        bundles = [root / "graph" / "bundles" / "hops" for root in (calm, killed)]
        names = [path.name for path in bundles[0].iterdir()]
        same, _, _ = filecmp.cmpfiles(*bundles, names, shallow=False)
        conclude(
            {
                "inside the budget": max(peaks) <= BUDGET_BYTES,
                "no finished unit ran again": all(
                    kept[stage].items() <= receipts(killed, stage).items() for stage in STAGES
                ),
                "the same bundle, byte for byte": same == names,
            }
        )


if __name__ == "__main__":
    main()
