"""All six stages on two Dask workers of one thread each, beside two threads, on one machine.

python -m benchmarks.cluster
"""

import shutil

from benchmarks.harness import Command, conclude, scratch
from tests.support.cluster import running_cluster

GRAPH = "synthetic:products,features=128,targets=245000"


def main() -> None:
    with scratch(needed_gb=15) as folder, running_cluster(folder / "dask") as cluster:
        for _ in range(2):
            cluster.add_worker(threads=1, memory="8GB")
        cluster.wait_for(2)
        manifests = []
        for name, options in {
            "threads": ["--workers", 2],
            "cluster": ["--scheduler", cluster.address],
        }.items():
            job = ["run", "--root", folder / "root", "--name", "graph", *options]
            small = [
                "--dataset",
                "synthetic:demo,targets=99",
                "--set",
                "partition.method=multilevel",
            ]
            for dataset in (small, ["--dataset", GRAPH]):  # The first loads the kernels.
                shutil.rmtree(folder / "root", ignore_errors=True)
                done = Command("pipeline", *job, *dataset).finish()
            stages = (f"{key} {each['seconds']:.1f}" for key, each in done.report["stages"].items())
            print(f"{name}: {done.seconds:.1f} s ({', '.join(stages)})", flush=True)
            paths = sorted(folder.glob("root/graph/bundles/*/manifest.json"))
            manifests.append([path.read_text() for path in paths])
    conclude({"the same two bundles": len(manifests[0]) == 2 and manifests[0] == manifests[1]})


if __name__ == "__main__":
    main()
