"""The pipeline dies at each write, flush, rename and deletion of a run of all six stages."""

import os
import random
import shutil
import threading

import pytest

from pipeline import metis
from pipeline.engine import arrays, bundle_files, direct
from tests.support.commands import (
    BOTH_BUNDLES,
    Hopmill,
    assignments,
    bundle_digests,
    lasting_files,
    slabs_of,
)
from tests.support.graphs import random_graph
from tests.support.oracle import assert_bundle_matches, assert_subgraphs_match

CHOSEN = {
    "store.chunk_bytes": 1024,
    "store.keep_bytes": 0,
    "neighbor2seq.hops": 2,
    "partition.parts": 3,
}
# Most states differ from another only in their block. All of them take three minutes.
SHARE_OF_STATES = 1 if os.environ.get("HOPMILL_EVERY_CRASH") else 0.4


class Crashes:
    """Keeps the root as it is at each event: as a crash leaves it, with nothing tidied up."""

    def __init__(self, root, patch):
        self.root, self.events, self.states = root, 0, {}
        self._unflushed, self._lock = set(), threading.RLock()
        self._real = {name: getattr(os, name) for name in ("fsync", "replace", "unlink")}
        for name in self._real:
            patch.setattr(
                os, name, lambda *arguments, name=name, **rest: self._call(name, arguments, rest)
            )
        for module in (arrays, bundle_files):
            patch.setattr(module, "write_at", self._write_in_halves)

    def _call(self, name, arguments, keywords):
        with self._lock:
            self._crash()
            self._real[name](*arguments, **keywords)
            if name == "fsync":
                self._unflushed.discard(os.fstat(arguments[0]).st_ino)

    def _write_in_halves(self, path, offset, size_bytes, pieces, **_):
        data, half = b"".join(map(bytes, pieces)), size_bytes // 2
        with self._lock:
            if "bundles" not in path.parts:
                self._unflushed.add(path.stat().st_ino)
            direct.write_at(path, offset, half, [data[:half]])
            self._crash()
            direct.write_at(path, offset + half, size_bytes - half, [data[half:]])

    def _crash(self):
        """Keeps what a kill would leave, and what a power cut would: no unflushed chunk."""
        self.events += 1
        files = [
            path for path in self.root.rglob("*") if path.is_file() and "lock" not in path.name
        ]
        killed = {path.relative_to(self.root): path.read_bytes() for path in files}
        lost = [
            p.relative_to(self.root)
            for p in files
            if p.name[0].isdigit() and p.stat().st_ino in self._unflushed
        ]
        for state in (killed, killed | dict.fromkeys(lost, b"")):
            # Temporary files are never read, so only which folders have one tells states apart.
            key = {(p.parent, b"") if p.suffix == ".tmp" else (p, state[p]) for p in state}
            self.states.setdefault(hash(frozenset(key)), state)


def remembering(function):
    """METIS takes most of a toy's time, in starting its process."""
    results = {}

    def remembered(indptr, indices, *rest):
        key = indptr.tobytes(), indices.tobytes(), rest
        if key not in results:
            results[key] = function(indptr, indices, *rest)
        return results[key].copy()

    return remembered


@pytest.mark.parametrize("is_tight", [False, True])
def test_each_resumed_run_equals_an_undisturbed_one(tmp_path, monkeypatch, is_tight):
    """With room, all six stages. Without, the three that then go by way of the disk."""
    stages = BOTH_BUNDLES[: 2 if is_tight else 4]
    chosen = CHOSEN | ({"store.lost_seconds": 0} if is_tight else {})
    monkeypatch.setattr(metis, "part_graph", remembering(metis.part_graph))
    graph = random_graph(0, nodes=24, edges=70, features=20, targets=6)
    raw, calm, hopmill = (
        graph.write_binary(tmp_path / "toy", compressed=is_tight),
        Hopmill(tmp_path / "a"),
        Hopmill(tmp_path / "b"),
    )
    with monkeypatch.context() as patch, slabs_of(*((1, 1) if is_tight else (2, 2))):
        crashes = Crashes(calm.root, patch)
        calm.run(raw, *stages, "--workers", 1, settings=chosen)
    assert_bundle_matches(calm.bundle(), graph, hops=2)
    if not is_tight:
        assert_subgraphs_match(calm.bundle().with_name("subgraphs"), graph)
    expected, files = bundle_digests(calm), lasting_files(calm.root)
    assert crashes.events > 400

    rng = random.Random(0)
    states = [*enumerate(crashes.states.values())]
    for number, state in rng.sample(states, round(SHARE_OF_STATES * len(states))):
        shutil.rmtree(hopmill.root, ignore_errors=True)
        for path, content in state.items():
            (hopmill.root / path).parent.mkdir(parents=True, exist_ok=True)
            (hopmill.root / path).write_bytes(content)
        # A bundle is whole, or it is absent.
        published = bundle_digests(hopmill)
        assert published.items() <= expected.items()
        assert {
            name for name in expected if (hopmill.bundle().parent / name).parent.exists()
        } == published.keys()

        # The last three stages need not run where the crash came before them.
        is_late = any("partition" in path.parts for path in state)
        options = [
            "--dataset",
            raw,
            *BOTH_BUNDLES[: 4 if is_late else 2],
            *assignments(CHOSEN | {"store.lost_seconds": rng.choice([0, 60])}),
            "--workers",
            rng.randint(1, 3),
        ]
        with slabs_of(rng.randint(1, 2), rng.randint(1, 2)):
            said = hopmill.invoke("pipeline", "run", *options).stderr
        assert "damaged" not in said, (
            f"state {number} had a receipt for a chunk that was not on disk"
        )
        later = () if is_late else ("subgraphs", "partition", "coarsen", "ppr")
        for found, wanted in (
            (bundle_digests(hopmill).items(), expected.items()),
            (lasting_files(hopmill.root), files),
        ):
            due = {each for each in wanted if not any(word in str(each) for word in later)}
            assert set(found) == due, f"state {number}"
