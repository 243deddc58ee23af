"""A synthetic graph in the files of ogbn-papers100M, from a server on loopback to a trained model.

python -m benchmarks.papers_download [--share 0.5]

The files are a deflated zip around a deflated data.npz. The budget and `store.keep_bytes` are cut
by the same share as the graph, so that the slabs are those of the real job under --memory 16GB.
The stages run twice: with room for a copy of the features, and as on a disk that has none.
"""

import argparse
import os
import shutil
import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from benchmarks.harness import Command, Finished, conclude, scratch, watching_disk
from benchmarks.versus_scripts import generate
from hopmill.files import allocated_bytes
from pipeline.catalog import KNOWN_DATASETS

NAME = "ogbn-papers100M"
REAL = KNOWN_DATASETS[NAME]
SLAB_BYTES, OTHER_BYTES = 14.4e9, 0.8e9
MOST_DISK_BYTES = 125e9


def pack(share: float, archive: Path) -> None:
    graph = f"synthetic:papers100M,nodes={int(share * REAL.counts.nodes)}"
    folder = generate(graph, archive.parent / archive.stem, "--compress")
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as packed:
        for path in filter(Path.is_file, sorted(folder.rglob("*"))):
            packed.write(path, path.relative_to(archive.parent))
    shutil.rmtree(folder)


def measured(title: str, root: Path, share: float, *command: object) -> tuple[Finished, float]:
    """With the peak of the root's disk, projected to the real size."""
    free_bytes = shutil.disk_usage(root).free + allocated_bytes(root)
    with watching_disk(root, free_bytes) as used:
        done = Command(*command, "--root", root, as_json=command[1] != "download").finish()
    print(
        f"{title:<28}{done.seconds:6.1f} s, memory {done.peak_bytes / 1e9:.2f} GB, disk "
        f"{max(used) / 1e9:.2f} GB; in proportion {done.seconds / share / 60:.0f} min and "
        f"{max(used) / share / 1e9:.0f} GB",
        flush=True,
    )
    return done, max(used) / share


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--share", type=float, default=0.5, help="Of the real nodes and edges.")
    share = parser.parse_args().share
    with scratch(needed_gb=int(230 * share)) as folder:
        (archive := folder / "mirror" / NAME / next(iter(REAL.files))).parent.mkdir(parents=True)
        pack(share, archive)
        print(f"The zip has {archive.stat().st_size / 1e9:.2f} GB.")
        (root := folder / "root").mkdir()
        handler = partial(SimpleHTTPRequestHandler, directory=folder / "mirror")
        with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
            threading.Thread(target=server.serve_forever, daemon=True).start()
            os.environ["HOPMILL_MIRROR"] = f"http://127.0.0.1:{server.server_port}"
            _, unpacking = measured(
                "download and unpack", root, share, "pipeline", "download", NAME
            )
            server.shutdown()

        job = ["pipeline", "run", "--dataset", root / NAME / "raw", "--name", "graph"]
        job += ["--stage", "neighbor2seq", "--memory", int(share * SLAB_BYTES + OTHER_BYTES)]
        job += ["--set", f"store.keep_bytes={int(share * 256e6)}"]
        measured("features copied", root, share, *job)
        shutil.rmtree(root / "graph")
        short = ["benchmarks.short_of_disk", *job[1:]]
        done, in_place = measured("features in place", root, share, *short)
        assert done.report["stages"]["ingest"]["in_place"]
        fit, _ = measured("2 epochs", root, share, "trainer", "fit", "--set", "epochs=2")
    most = max(unpacking, in_place)
    conclude(
        {
            f"projected, under 125 GB of disk: {most / 1e9:.0f}": most < MOST_DISK_BYTES,
            # Of 172 classes, which are about equally common.
            f"the trainer learns: {fit.report['test']:.1%}": fit.report["test"] > 0.1,
        }
    )


if __name__ == "__main__":
    main()
