"""Weighted hops, their mass and label hops, against SciPy."""

import shutil
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

from hopmill.bundle import Bundle
from pipeline.stages import csr, sorting
from pipeline.stages.neighbor2seq import slab, step
from tests.support.commands import BOTH_BUNDLES, Hopmill, digests, ran, slabs_of
from tests.support.graphs import REAL_GRAPHS, Graph, flip_byte, random_graph, tiny_graph
from tests.support.oracle import transition
from tests.support.tables import CLASSES, Tables, by_id, ids_of
from tests.test_hops import DIRECTIONS, OPERATORS, as_settings
from tests.test_resume import failing_after
from tests.test_verify import after

WEIBO = REAL_GRAPHS.parent / "tables" / "weibo"
AS_GIVEN = "settings: {ingest: {encode: false}}\n"
LABEL_HOPS = as_settings(label_hops=2, label_folds=2)
NO_SPARES = {"store.keep_bytes": 0}


@dataclass
class Weighted:
    graph: Graph
    weights: np.ndarray | None

    def write(self, folder):
        tables, description = Tables.of(self.graph), AS_GIVEN
        if self.weights is not None:
            tables.edges["amount"] = np.float32(self.weights).astype(float)
            description += "edges: {weight: amount}\n"
        (tables.write(folder) / "dataset.yaml").write_text(description)
        return folder


def with_amounts(graph, seed=0):
    """With repeats, both directions, self edges, a hub, zeros, and a node that has only zeros."""
    rng, edges, every = np.random.default_rng(seed), graph.edges, np.arange(graph.nodes)
    hub = np.stack([every * 0, every], axis=1)
    loops = np.stack([every[:3], every[:3]], axis=1)
    edges = rng.permutation(np.vstack([edges, *[edges[:5]] * 20, edges[:30, ::-1], hub, loops]))
    weights = rng.lognormal(0, 2, len(edges)) * (rng.random(len(edges)) < 0.9)
    weights[(edges == every[-1]).any(axis=1)] = 0
    return Weighted(replace(graph, edges=edges), weights)


@pytest.fixture
def amounts():
    return with_amounts(random_graph(0, nodes=150, edges=400, features=3, targets=60))


def weighted_adjacency(edges, weights, nodes, direction):
    is_kept = edges[:, 0] != edges[:, 1]
    values = np.float32(weights).astype(float)[is_kept]
    out = sparse.coo_array((values, edges[is_kept].T), shape=(nodes, nodes))
    return {"out": out, "in": out.T, "undirected": out + out.T}[direction].tocsr()


def given_columns(path, hop):
    """Without any that ingest has made from the edges."""
    names = Bundle(path).manifest.feature_names
    given = [at for at, name in enumerate(names) if name[0] == "f" and name[1:].isdigit()]
    return np.load(path / f"hop_{hop}.npy")[:, given]


def assert_follows(step_matrix, exact, stored_hops, nodes, tolerance=3e-6):
    sizes = abs(exact)
    for hop, stored in enumerate(stored_hops, 1):
        exact, sizes = step_matrix @ exact, step_matrix @ sizes
        assert (abs(stored - exact[nodes]) <= tolerance * sizes[nodes]).all(), f"hop {hop} is wrong"


def assert_matches_scipy(path, weighted):
    bundle, graph = Bundle(path), weighted.graph
    chosen = {key.split(".")[-1]: value for key, value in bundle.manifest.settings.items()}
    nodes = pd.Index(ids_of(graph)).get_indexer(by_id(path, "split").index)
    whole = weighted_adjacency(graph.edges, weighted.weights, graph.nodes, chosen["direction"])
    is_train, mass = graph.split_codes == 1, bundle.array("hop_mass")

    def step_matrix(of_training_rows):
        is_apart = chosen["inductive"] and of_training_rows
        matrix = (whole * is_train * is_train[:, None]).tocsr() if is_apart else whole
        return transition(matrix, chosen["operator"], chosen["self_loops"])

    first = np.hstack([graph.features, np.ones((graph.nodes, 1))])
    hops = range(1, chosen["hops"] + 1)
    stored = [np.hstack([given_columns(path, hop), mass[:, [hop]]]) for hop in hops]
    for in_training in (False, True):
        rows = is_train[nodes] == in_training
        assert_follows(step_matrix(in_training), first, [s[rows] for s in stored], nodes[rows])

    if chosen["label_hops"]:
        stored = [bundle.array(f"label_hop_{hop + 1}") for hop in range(chosen["label_hops"])]
        fold_of, folds = np.full(graph.nodes, -1), chosen["label_folds"]
        fold_of[nodes] = bundle.array("label_fold")
        is_class = CLASSES[graph.labels.astype(int)] == bundle.manifest.classes
        first = np.hstack([is_class, np.ones((graph.nodes, 1))]) * is_train[:, None]
        for fold in np.unique(fold_of[nodes]):
            known = first * (fold_of != fold)[:, None] * (1 if fold < 0 else folds / (folds - 1))
            rows = fold_of[nodes] == fold
            assert_follows(step_matrix(fold >= 0), known, [s[rows] for s in stored], nodes[rows])


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_every_operator_matches_scipy(hopmill, amounts, toy, direction):
    raw = amounts.write(toy)
    for operator in OPERATORS:
        hopmill.run(raw, settings=LABEL_HOPS | as_settings(direction, operator=operator))
        assert_matches_scipy(hopmill.bundle(), amounts)
    assert hopmill.problems() == {}


@settings(max_examples=10)
@given(
    seed=st.integers(0, 999),
    nodes=st.integers(9, 160),
    chosen=st.fixed_dictionaries(
        {
            "inductive": st.booleans(),
            "csr.direction": st.sampled_from(DIRECTIONS),
            "ingest.undirected_edges": st.sampled_from([False, False, True]),
            "neighbor2seq.operator": st.sampled_from(OPERATORS),
            "neighbor2seq.self_loops": st.booleans(),
            "neighbor2seq.hops": st.integers(1, 3),
            "neighbor2seq.label_hops": st.integers(0, 2),
            "neighbor2seq.rows": st.sampled_from(["split", "all"]),
            "store.chunk_bytes": st.sampled_from([2048, 1 << 24]),
            "store.lost_seconds": st.sampled_from([0, 60]),
            "store.keep_bytes": st.sampled_from([0, "1MB"]),
        }
    ),
    slabs=st.tuples(st.integers(1, 2), st.integers(1, 2)),
)
def test_odd_graphs_match_scipy(tmp_path_factory, seed, nodes, chosen, slabs):
    folder = tmp_path_factory.mktemp("weights")
    graph = random_graph(seed, nodes, edges=nodes * (seed % 3), features=1 + seed % 20, targets=99)
    hopmill, weighted = Hopmill(folder / "root"), with_amounts(graph, seed)
    with slabs_of(*slabs):
        hopmill.run(weighted.write(folder / "toy"), settings=LABEL_HOPS | chosen)
    assert_matches_scipy(hopmill.bundle(), weighted)
    assert hopmill.problems() == {}


@pytest.mark.parametrize(
    ("chosen", "expected"),
    [
        ({}, [1 + 6 * 10, 6 + 10 + 0.5 * 100, 0.5 * 10 + 100]),
        ({"csr.direction": "out"}, [1 + 5 * 10, 1 + 10 + 0.5 * 100, 100]),
        ({"csr.direction": "in", "ingest.undirected_edges": True}, [61, 66, 105]),
    ],
)
def test_repeats_and_directions_add_up_and_a_self_edge_does_not(hopmill, toy, chosen, expected):
    graph = tiny_graph([(0, 1), (0, 1), (1, 0), (0, 0), (1, 2)], [1, 10, 100])
    hopmill.run(Weighted(graph, [2, 3, 1, 7, 0.5]).write(toy), settings=chosen)
    order = np.argsort(by_id(hopmill.bundle(), "split").index)
    assert given_columns(hopmill.bundle(), 1)[order, 0].tolist() == expected


def test_weights_of_one_give_the_unweighted_bytes(amounts, tmp_path):
    graph = replace(amounts.graph, edges=np.unique(np.sort(amounts.graph.edges), axis=0))
    ones, plain = Hopmill(tmp_path / "ones"), Hopmill(tmp_path / "plain")
    Weighted(graph, np.ones(len(graph.edges))).write(tmp_path / "a" / "toy")
    Weighted(graph, None).write(tmp_path / "b" / "toy")
    for direction, operator in zip(DIRECTIONS, OPERATORS, strict=True):
        chosen = LABEL_HOPS | as_settings(
            direction, operator=operator, self_loops=direction != "in"
        )
        ones.run(tmp_path / "a" / "toy", settings=chosen | {"store.chunk_bytes": "1MB"})
        plain.run(tmp_path / "b" / "toy", settings=chosen | {"store.chunk_bytes": "1MB"})
        for name in ("hop_mass.npy", "label_hop_2.npy", "degree.npy"):
            assert (ones.bundle() / name).read_bytes() == (plain.bundle() / name).read_bytes()
        found, expected = (given_columns(each.bundle(), 3) for each in (ones, plain))
        assert found.tobytes() == expected.tobytes()
    assert not any(plain.store().glob("*/*weights*"))


def test_no_byte_depends_on_the_budget_or_on_the_way(amounts, toy, tmp_path, monkeypatch):
    def built(name, *options, chosen=None):
        hopmill = Hopmill(tmp_path / name)
        hopmill.run(toy, *options, settings={"neighbor2seq.operator": "mean"} | (chosen or {}))
        stored = [digests(hopmill.store() / "csr" / name) for name in ("weights", "row_sums")]
        return stored, given_columns(hopmill.bundle(), 3).tobytes()

    amounts.write(toy)
    expected = built("large", "--workers", 3)
    assert all(expected[0])
    least = Hopmill(tmp_path / "small").least_budget(toy)
    assert built("small", "--memory", least, chosen={"store.lost_seconds": 0}) == expected
    assert (tmp_path / "small/toy/store/csr/bucket_weights").exists()

    # The edges in another order, grouped in rounds, and a slab that is swept.
    Weighted(replace(amounts.graph, edges=amounts.graph.edges[::-1]), amounts.weights[::-1]).write(
        toy
    )
    monkeypatch.setattr(csr.Csr, "_round_size", lambda *_: 2)
    for name, value in {"SWEPT_BYTES": 0, "RANGE_BYTES": 4096, "SWEEP_ENTRIES": 200}.items():
        monkeypatch.setattr(slab, name, value)
    assert built("others") == expected


@pytest.mark.parametrize(
    ("weight", "feature"), [(1e9, 1), (1e-12, 1), (1e30, 1e15), (1e-40, 1e-12)]
)
def test_a_mean_takes_weights_of_any_size(hopmill, small_graph, toy, weight, feature):
    """In the last two, a weight times a feature is outside float32's range."""
    weighted = with_amounts(replace(small_graph, features=small_graph.features * feature))
    weighted.weights *= weight
    weighted.write(toy)
    for operator, self_loops in (("mean", False), ("mean", True), ("symmetric", False)):
        chosen = as_settings(operator=operator, self_loops=self_loops)
        hopmill.run(toy, settings=chosen | {"store.chunk_bytes": "1MB"})
        assert_matches_scipy(hopmill.bundle(), weighted)
    assert hopmill.problems() == {}


@pytest.mark.parametrize(
    ("weight", "hop", "size"),
    [(1e9, 5, "large"), (3e38, 1, "large"), (1e-12, 4, "small"), (1e-40, 1, "small")],
)
def test_walks_that_leave_float32_are_an_error(hopmill, toy, weight, hop, size):
    triangle = Weighted(tiny_graph([(0, 1), (1, 2), (2, 0)], [1, 2, 3]), [weight] * 3)
    chosen = as_settings(hops=5, self_loops=False)
    message = hopmill.run(triangle.write(toy), settings=chosen, status=2)
    assert f"Hop {hop} of node 0 is too {size} for float32" in message
    assert "weights" in message
    assert not hopmill.bundle().exists()


def test_repeats_that_add_up_past_float32_are_an_error(hopmill, toy):
    graph = tiny_graph([(0, 1), (1, 0), (1, 2)], [1, 2, 3])
    message = hopmill.run(Weighted(graph, [2e38, 2e38, 1]).write(toy), status=2)
    assert "add up to more than float32 holds" in message


def chunks_of(hopmill, array):
    return sorted(hopmill.store().glob(f"{array}/[0-9]*"))


def test_the_weights_are_freed_with_the_edges_and_come_back_with_them(hopmill, amounts, toy):
    hopmill.run(amounts.write(toy), "--stage", "ingest", settings=NO_SPARES)
    assert len(chunks_of(hopmill, "ingest/weights")) == len(chunks_of(hopmill, "ingest/edges")) > 1
    assert "ingest" not in ran(hopmill.run(toy, settings=NO_SPARES))
    assert chunks_of(hopmill, "ingest/weights") == chunks_of(hopmill, "ingest/edges") == []
    hopmill.run(toy, settings=as_settings("in"))
    assert_matches_scipy(hopmill.bundle(), amounts)

    # They are spares now: checked by `verify`, and enough for another csr without the raw files.
    flip_byte(chunks_of(hopmill, "ingest/weights")[0], 3)
    assert hopmill.problems() == {"store/ingest/weights/0": "damaged"}
    hopmill.run(toy, settings=as_settings("in"))
    shutil.rmtree(toy)
    hopmill.clean()
    hopmill.run("toy", settings=as_settings("out") | {"ingest.encode": False})
    assert_matches_scipy(hopmill.bundle(), amounts)

    # Edges without their weights could not give the CSR again.
    chunks_of(hopmill, "ingest/weights")[0].unlink()
    assert "csr" in hopmill.clean()["only_copies"]


@pytest.mark.parametrize("lost_seconds", [0, 60])
def test_a_stopped_csr_resumes(hopmill, amounts, toy, monkeypatch, lost_seconds):
    chosen = NO_SPARES | {"store.lost_seconds": lost_seconds}
    with monkeypatch.context() as patch:
        patch.setattr(sorting, "add_repeats", failing_after(2, sorting.add_repeats, OSError()))
        hopmill.run(amounts.write(toy), "--workers", 1, settings=chosen, status=1)
    report = hopmill.run(toy, settings=chosen)["stages"]["csr"]
    assert report["units_run"] == len(chunks_of(hopmill, "csr/weights")) - 2
    assert_matches_scipy(hopmill.bundle(), amounts)


def test_damaged_weights_are_found_and_repaired(hopmill, amounts, toy):
    hopmill.run(amounts.write(toy), settings=NO_SPARES)
    expected = digests(hopmill.store() / "csr")
    for chunk in ("weights/1", "row_sums/2"):
        flip_byte(hopmill.store() / "csr" / chunk, 3)
    assert hopmill.problems() == {f"store/csr/{c}": "damaged" for c in ("weights/1", "row_sums/2")}
    hopmill.run(toy, settings=NO_SPARES)
    assert digests(hopmill.store() / "csr") == expected

    flip_byte(hopmill.store() / "csr/weights/0", 3)  # A hop that reads it finds that itself.
    hopmill.run(toy, settings=NO_SPARES | as_settings(operator="mean"))
    assert_matches_scipy(hopmill.bundle(), amounts)


@pytest.mark.parametrize("fault", ["a hop's weights", "the degrees"])
def test_verify_finds_a_fault_by_another_method(hopmill, amounts, toy, monkeypatch, fault):
    def unweighted(indptr, indices, nodes, loops, weights, *rest, propagate=step.propagate):
        weights.entries[:] = 1
        return propagate(indptr, indices, nodes, loops, weights, *rest)

    def spoil_the_sums(*arguments):
        arguments[-1][:] *= 1.001

    if fault == "the degrees":
        monkeypatch.setattr(sorting, "add_repeats", after(sorting.add_repeats, spoil_the_sums))
    else:
        monkeypatch.setattr(step, "propagate", unweighted)
    hopmill.run(amounts.write(toy), settings=LABEL_HOPS | as_settings(operator="mean"))
    problems = hopmill.problems()
    assert problems["bundles/hops/hop_2.npy"] == problems["bundles/hops/label_hop_2.npy"] == "wrong"


def test_the_stages_that_ignore_weights_say_so(hopmill, small_graph, toy):
    def stages_that_say_so(weights):
        arguments = "run", "--dataset", Weighted(small_graph, weights).write(toy), *BOTH_BUNDLES
        lines = hopmill.invoke("pipeline", *arguments).stderr.splitlines()
        return [line.split(":")[0] for line in lines if "weights are ignored" in line]

    assert stages_that_say_so(None) == []
    assert stages_that_say_so(np.arange(150)) == ["partition", "coarsen", "ppr"]


@pytest.mark.parametrize("inductive", [False, True])
def test_verify_knows_the_label_hops_of_a_regression(hopmill, amounts, toy, monkeypatch, inductive):
    nodes = pd.read_csv(amounts.write(toy) / "nodes.csv")
    labels = (1e9 + nodes.f0**3).where(nodes.index % 7 > 0)
    nodes.assign(label=labels).to_csv(toy / "nodes.csv", index=False)
    with (toy / "dataset.yaml").open("a") as description:
        description.write("task: regression\n")
    chosen = LABEL_HOPS | {"inductive": inductive, "store.chunk_bytes": "1MB"}
    hopmill.run(toy, settings=chosen)
    assert hopmill.problems() == {}
    monkeypatch.setattr("pipeline.stages.neighbor2seq.labels.in_spreads", lambda x, c, _: x - c)
    hopmill.run(toy, settings=chosen | as_settings(operator="mean"))
    assert hopmill.problems() == {f"bundles/hops/label_hop_{hop}.npy": "wrong" for hop in (1, 2)}


def test_weibo_matches_scipy(hopmill):
    """Only users have rows, so the columns that are compared are those that hashtags lack."""
    if not WEIBO.is_dir():
        pytest.skip(f"the real graph is not in {WEIBO}")
    users, uses = (pd.read_csv(WEIBO / f"{name}.csv.gz") for name in ("user", "uses"))
    hashtags, names = pd.factorize(uses.target)
    edges = np.stack([pd.Index(users.id).get_indexer(uses.source), len(users) + hashtags], axis=1)
    count, path = len(users) + len(names), hopmill.bundle("weibo")
    matrix = weighted_adjacency(edges, uses.posts, count, "undirected")
    for operator in OPERATORS:
        chosen = LABEL_HOPS | as_settings(operator=operator) | {"store.chunk_bytes": "512KiB"}
        hopmill.run(WEIBO, settings=chosen)
        bundle, step_matrix = Bundle(path), transition(matrix, operator, self_loops=True)
        nodes = pd.Index(users.id).get_indexer(by_id(path, "split").index.astype(int))
        columns = [at for at, c in enumerate(bundle.manifest.columns) if c.mask == "type=user"]
        assert len(nodes) == len(users)
        assert columns
        hops = [
            np.hstack([bundle.array(f"hop_{hop}")[:, columns], bundle.array("hop_mass")[:, [hop]]])
            for hop in range(4)
        ]
        first = np.hstack([np.zeros((count, len(columns))), np.ones((count, 1))])
        first[nodes] = hops[0]
        # A user's own hashtags give equal terms, whose roundings add up.
        assert_follows(step_matrix, first, hops[1:], nodes, tolerance=1e-5)

        known, is_train = np.zeros((count, 3)), (users.split == "train").to_numpy()
        known[: len(users)] = np.c_[np.eye(2)[users.label], np.ones(len(users))] * is_train[:, None]
        rows = ~is_train[nodes]
        stored = [bundle.array(f"label_hop_{hop}")[rows] for hop in (1, 2)]
        assert_follows(step_matrix, known, stored, nodes[rows], tolerance=1e-5)
    assert hopmill.problems("weibo") == {}
