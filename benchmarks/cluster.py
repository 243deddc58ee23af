"""The stages up to the hops on two Dask workers of one thread each, beside two threads.

python -m benchmarks.cluster

It needs root and iproute2: each worker has a network namespace and a host name of its own. They
share this machine's disk and cores. In a last run, one of them is killed during the hops.
"""

import shutil
import subprocess
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from statistics import median

from benchmarks.harness import Command, Finished, conclude, scratch
from benchmarks.versus_scripts import GRAPH, generate
from tests.support.cluster import running_cluster

ROUNDS = 3
NETWORK = "10.213.0"  # It exists only between the namespaces.
# Each worker notes the bytes of features that it reads.
PRELOAD = """
import functools, inspect, socket
from pipeline.engine.arrays import StoredArray

read_rows = inspect.unwrap(StoredArray._read_rows)  # Dask runs this file twice.

@functools.wraps(read_rows)
def noting(self, block, lane, first, out):
    if self.name == "features":
        with open(f"read-{socket.gethostname()}", "a") as file:
            print(out.nbytes, file=file)
    return read_rows(self, block, lane, first, out)

StoredArray._read_rows = noting
"""


@contextmanager
def hosts(count: int) -> Iterator[list[list[str]]]:
    """For each, the words that run a command there. The first has the bridge that joins them."""
    names = [f"hopmill-{uuid.uuid4().hex[:6]}" for _ in range(count)]

    def ip(name: str, words: str) -> None:
        subprocess.run(["ip", "-netns", name, *words.split()], check=True)

    with ExitStack() as stack:
        for number, name in enumerate(names):
            subprocess.run(["ip", "netns", "add", name], check=True)
            stack.callback(subprocess.run, ["ip", "netns", "delete", name])
            if number:
                ip(name, f"link add wire type veth peer name to{number} netns {names[0]}")
                ip(names[0], f"link set to{number} master wire up")
            else:
                ip(name, "link add wire type bridge")
            ip(name, f"address add {NETWORK}.{number + 1}/24 dev wire")
            ip(name, "link set wire up")
            ip(name, "link set lo up")
        named = ["unshare", "--uts", "sh", "-c", 'hostname "$0" && exec "$@"']
        yield [["ip", "netns", "exec", name, *named, name] for name in names]


def main() -> None:
    with ExitStack() as stack:
        folder, (head, *nodes) = stack.enter_context(scratch(15)), stack.enter_context(hosts(3))
        root, raw, logs = folder / "root", generate(GRAPH, folder / "raw"), folder / "dask"
        cluster = stack.enter_context(running_cluster(logs, head, f"{NETWORK}.1"))
        (logs / "noting.py").write_text(PRELOAD)
        for number, node in enumerate(nodes, 2):
            place = {"through": node, "host": f"{NETWORK}.{number}"}
            cluster.add_worker("--preload", "noting.py", threads=1, memory="8GB", **place)
        ways = {"threads": ["--workers", 2], "cluster": ["--scheduler", cluster.address]}

        def start(way: str, dataset: object = raw, stage: str = "neighbor2seq") -> Command:
            job = ["--dataset", dataset, "--root", root, "--name", "graph", "--stage", stage]
            return Command("pipeline", "run", *job, *ways[way], through=head)

        def hops_again(way: str) -> Command:
            for path in ("bundles", "store/neighbor2seq"):
                shutil.rmtree(root / "graph" / path, ignore_errors=True)
            for path in logs.glob("read-*"):
                path.unlink()
            return start(way)

        def manifest() -> str:
            return (root / "graph/bundles/hops/manifest.json").read_text()

        def seconds(done: Finished, stage: str = "neighbor2seq") -> float:
            return done.report["stages"][stage]["seconds"]

        for way in ways:
            start(way, "synthetic:demo,features=128,targets=99").finish()  # Loads the kernels.
            shutil.rmtree(root)
        done = start("cluster", stage="csr").finish()
        print(f"cluster: ingest {seconds(done, 'ingest'):.1f} s, csr {seconds(done, 'csr'):.1f} s")

        times, manifests = {way: [] for way in ways}, set()
        for way in [*ways] * ROUNDS:
            times[way].append(seconds(hops_again(way).finish()))
            manifests.add(manifest())
        feature_bytes = sum(path.stat().st_size for path in root.glob("*/*/ingest/features/*"))
        read = [sum(map(int, path.read_text().split())) for path in logs.glob("read-*")]
        shares = [round(each / feature_bytes, 2) for each in read]
        print(f"neighbor2seq, in seconds: {times}")

        command = hops_again("cluster")
        time.sleep(median(times["cluster"]) / 2)
        cluster.workers[0].kill()
        print(f"with a worker killed half way: {seconds(command.finish()):.1f} s")
        manifests.add(manifest())
    ratio = median(times["cluster"]) / median(times["threads"])
    conclude(
        {
            f"at most 1.15 times as long as on threads: {ratio:.2f}": ratio <= 1.15,
            f"each reads about half of the features: {shares}": max(shares) <= 0.6,
            "the same bundle every time": len(manifests) == 1,
        }
    )


if __name__ == "__main__":
    main()
