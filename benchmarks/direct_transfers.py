"""ingest and csr of the products graph, bypassing the system's cache and going through it.

python -m benchmarks.direct_transfers
"""

import resource
import shutil
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

from benchmarks.harness import conclude, scratch
from benchmarks.versus_scripts import GRAPH, PAUSE_S, ROUNDS, generate

WITH_THRESHOLD = """
import sys
from pipeline.cli import main
from pipeline.engine import direct
direct.FAST_BYTES_PER_S = float(sys.argv.pop(1))
main()
"""
THRESHOLDS = {"direct": "1", "through the cache": "inf"}


def measure(raw: Path, threshold: str) -> tuple[float, float]:
    """Seconds by the clock, and of the processor."""
    shutil.rmtree(root := raw.with_name("root"), ignore_errors=True)
    time.sleep(PAUSE_S)
    job = ["run", "--dataset", raw, "--root", root, "--stage", "csr"]
    before, started = resource.getrusage(resource.RUSAGE_CHILDREN), time.monotonic()
    subprocess.run([sys.executable, "-c", WITH_THRESHOLD, threshold, *job], check=True)
    seconds, after = time.monotonic() - started, resource.getrusage(resource.RUSAGE_CHILDREN)
    return seconds, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main() -> None:
    with scratch(needed_gb=10) as folder:
        measure(generate("synthetic:demo", folder / "small"), "1")  # Compiles.
        raw = generate(GRAPH, folder / "raw")
        rounds = [[measure(raw, each) for each in THRESHOLDS.values()] for _ in range(ROUNDS)]
    processor = []
    for name, runs in zip(THRESHOLDS, zip(*rounds, strict=True), strict=True):
        seconds, processor_s = map(median, zip(*runs, strict=True))
        processor.append(processor_s)
        print(f"{name:<20}{seconds:6.1f} s, and {processor_s:.1f} s of the processor")
    ratio = processor[0] / processor[1]
    conclude({f"direct: at most 0.9 of the processor's time: {ratio:.2f}": ratio <= 0.9})


if __name__ == "__main__":
    main()
