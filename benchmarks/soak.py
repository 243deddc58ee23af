"""200 real SIGKILLs at random times, with other options and another root's path after each.

python -m benchmarks.soak
"""

import json
import random
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks.harness import Command, conclude, scratch
from benchmarks.versus_scripts import generate

GRAPH = "synthetic:products,nodes=200000,edges=2000000,features=320,targets=20000"
SETTINGS = ["partition.method=multilevel", "store.chunk_bytes=2MiB", "store.keep_bytes=0"]
KILLS = 200
SOONEST_KILL_S, LATEST_KILL_S = 0.5, 3.5
# A hop of a few seconds is not worth saving. If no kill came later than it, all would hit that hop.
LATER_PER_KILL_S = 0.2
HANG_S = 300


def command(root: Path, *options: object) -> list[str]:
    settings = [word for setting in SETTINGS for word in ("--set", setting)]
    job = ["run", "--dataset", "graph", "--root", root, *settings, *options]
    return [sys.executable, "-m", "pipeline", *map(str, job)]


def manifests(root: Path) -> list[dict]:
    """They hold each file's checksum, and `verify` holds the files to those."""
    Command("pipeline", "verify", "--dataset", "graph", "--root", root, "--sample", 0).finish()
    paths = sorted(root.glob("graph/bundles/[!.]*/manifest.json"))
    return [json.loads(path.read_text()) for path in paths]


def start_afresh(root: Path) -> None:
    for name in ("store", "bundles"):
        shutil.rmtree(root / "graph" / name)


def main() -> None:
    rng = random.Random(0)
    with scratch(needed_gb=5) as folder:
        root = folder / "root"
        generate(GRAPH, root / "graph", "--compress")
        subprocess.run(command(root), check=True)
        expected, kills, finished, wrong, failures = manifests(root), 0, 0, 0, 0
        kills_before_run = 0
        start_afresh(root)
        while kills < KILLS or (root / "graph" / "store").exists():
            root = root.rename(folder / f"root-{kills}-{finished}-{failures}")
            memory = rng.choice(["690MB", "750MB", "4GB"])  # The first is near the minimum.
            options = ["--memory", memory, "--workers", rng.randint(1, 4)]
            latest_s = LATEST_KILL_S + LATER_PER_KILL_S * (kills - kills_before_run)
            limit_s = rng.uniform(SOONEST_KILL_S, latest_s) if kills < KILLS else HANG_S
            try:  # A timeout sends SIGKILL.
                done = subprocess.run(command(root, *options), capture_output=True, timeout=limit_s)
            except subprocess.TimeoutExpired:
                if (kills := kills + 1) > KILLS:
                    sys.exit("The last run hangs.")
                continue
            if done.returncode:
                print(done.stderr.decode())
                failures += 1
            else:
                finished += 1
                wrong += manifests(root) != expected
            kills_before_run = kills
            start_afresh(root)
            print(f"{kills} kills, {finished} runs finished", flush=True)
    conclude(
        {
            f"no wrong result in {finished} finished runs: {wrong}": finished > 0 and not wrong,
            f"no run failed, so none needed cleaning up: {failures}": not failures,
        }
    )


if __name__ == "__main__":
    main()
