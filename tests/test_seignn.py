"""The implicit layer against dense algebra, and the model from the command line."""

import re
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from sklearn import metrics

from hopmill.bundle import Bundle, Split
from tests.support.graphs import paths_graph, random_graph
from tests.support.oracle import adjacency, transition
from tests.test_trainer import predictions, weights_of
from trainer.data.inputs import InputShape
from trainer.models import solvers
from trainer.models.adjacency import Adjacency, spread
from trainer.models.seignn import ImplicitLayer, Seignn, SeignnSettings
from trainer.training.training_set import scored_rows

QUICK = {"epochs": 2, "hidden": 8, "batch_size": 7}


class Small:
    """A layer on 12 nodes, and its fixed point from the Kronecker form of the equation."""

    def __init__(self, **chosen):
        torch.manual_seed(0)
        matrix = transition(
            adjacency(random_graph(0, 12, 20), "undirected"), "symmetric", True
        ).tocsr()
        csr = matrix.indptr.astype(int), matrix.indices.astype(int), matrix.data
        self.adjacency, self.dense = (
            Adjacency(*map(torch.tensor, csr)),
            torch.tensor(matrix.toarray()),
        )
        self.layer = ImplicitLayer(SeignnSettings(hidden=4, **chosen).adapted(9), 3).double()
        self.layer.weight.data += 0.1 * torch.randn(4, 4)
        self.x = torch.randn(12, 3, dtype=torch.float64)

    def exact(self):
        weight, f = self.layer.weight, self.dense @ self.layer.linear(self.x)
        if self.layer.settings.norm == "spectral":
            bounded = weight / torch.linalg.svdvals(weight)[0]
        else:
            bounded = weight.T @ weight / (weight.T @ weight).square().sum().sqrt()
        system = torch.eye(48) - self.layer.settings.gamma * torch.kron(
            self.dense, bounded.T.contiguous()
        )
        return torch.linalg.solve(system, f.ravel()).reshape(12, 4)

    def error(self, found):
        return ((found - self.exact()).norm() / self.exact().norm()).item()


@pytest.mark.parametrize("norm", ["spectral", "frobenius"])
@pytest.mark.parametrize(
    ("solver", "training"), [("iterative", True), ("stochastic", False), ("chebyshev", False)]
)
def test_iteration_reaches_the_closed_form(norm, solver, training):
    small = Small(norm=norm, solver=solver, tolerance=1e-8)
    assert small.error(small.layer.train(training)(small.x, small.adjacency)) < 1e-6


def test_the_stochastic_mean_converges_where_the_truncated_series_stays_biased():
    small = Small()
    with torch.no_grad():
        f, weight = small.dense @ small.layer.linear(small.x), 0.8 * small.layer.bounded_weight()

        def step(z):
            return small.dense @ z @ weight

        draws = torch.stack(
            [solvers.series(step, f, solvers.drawn_factors(3, 0.8, 73)) for _ in range(6400)]
        )
        few, many = (
            np.mean([small.error(group.mean(0)) for group in draws.split(size)])
            for size in (4, 400)
        )
        assert many < few / 5  # Ten times smaller in expectation.
        assert small.error(draws.mean(0)) < 0.005
        assert small.error(solvers.series(step, f, [1] * 3)) > 0.1
        torch.testing.assert_close(solvers.series(step, f, [1] * 2), f + step(f) + step(step(f)))


def test_the_layer_is_unbiased_with_the_stochastic_solver_and_biased_with_neumann():
    stochastic, neumann = Small(solver="stochastic"), Small(solver="neumann")
    with torch.no_grad():
        draws = [stochastic.layer(stochastic.x, stochastic.adjacency) for _ in range(1000)]
        trained, evaluated = (
            neumann.layer.train(m)(neumann.x, neumann.adjacency) for m in (True, False)
        )
    assert torch.equal(trained, evaluated)
    assert stochastic.error(torch.stack(draws).mean(0)) < 0.02 < 0.1 < neumann.error(trained)


@pytest.mark.parametrize(("steps", "least_cosine"), [(5, 0.9), (200, 0.999999)])
def test_the_phantom_gradient_points_the_way_of_the_exact_one(steps, least_cosine):
    small = Small(solver="iterative", tolerance=1e-8, phantom_steps=steps)
    goal, parameters = torch.randn(12, 4), list(small.layer.parameters())
    phantom, exact = (
        torch.autograd.grad((z - goal).square().sum(), parameters)
        for z in (small.layer(small.x, small.adjacency), small.exact())
    )
    for found, expected in zip(phantom, exact, strict=True):
        assert torch.cosine_similarity(found.ravel(), expected.ravel(), dim=0) > least_cosine


def test_memory_for_the_backward_pass_does_not_grow_with_the_solvers_steps():
    def saved(terms):
        small, tensors = Small(solver="neumann", terms=terms), []
        with torch.autograd.graph.saved_tensors_hooks(tensors.append, lambda _: None):
            small.layer(small.x, small.adjacency)
        return len(tensors)

    assert 0 < saved(1) == saved(50)


@settings(max_examples=25)
@given(
    gamma=st.sampled_from([0.01, 0.5, 0.8, 0.99]),
    tolerance=st.sampled_from([1e-2, 1e-3, 1e-6]),
    weight=st.sampled_from(["identity", "negative", "rotation", "nilpotent", "random"]),
)
def test_chebyshev_meets_its_tolerance_for_any_weight(gamma, tolerance, weight):
    small = Small(gamma=gamma, tolerance=tolerance)
    small.layer.weight.data = {
        "identity": torch.eye(4),
        "negative": -torch.eye(4),
        "rotation": torch.eye(4).roll(1, 0),
        "nilpotent": torch.ones(3).diag(1),
        "random": torch.randn(4, 4),
    }[weight].double()
    first_term = (1 - gamma**2) ** -0.5  # At most, relative to S X V.
    assert small.error(small.layer.eval()(small.x, small.adjacency)) < 2 * tolerance * first_term


def test_chebyshevs_draws_are_unbiased_and_vary_less_than_the_papers():
    errors = {}
    for solver in ("stochastic", "chebyshev"):
        small = Small(solver=solver)
        with torch.no_grad():
            draws = torch.stack([small.layer(small.x, small.adjacency) for _ in range(300)])
        errors[solver] = np.mean([small.error(draw) for draw in draws[:100]])
    assert small.error(draws.mean(0)) < errors["chebyshev"] / 5
    assert errors["chebyshev"] < errors["stochastic"]


def test_chebyshev_has_the_exact_gradient_of_the_rows_that_are_asked_for():
    small, rows = Small(tolerance=1e-9), torch.tensor([7, 2, 3])
    found, exact = small.layer.eval()(small.x, small.adjacency, rows), small.exact()[rows]
    torch.testing.assert_close(found, exact, rtol=0, atol=1e-5)
    parameters = list(small.layer.parameters())
    torch.testing.assert_close(
        *(torch.autograd.grad(z.square().sum(), parameters) for z in (found, exact)),
        rtol=1e-4,
        atol=1e-4,
    )


@pytest.mark.parametrize("noise", [0, 1e-6, 1e-4, 1e-2, 10])
@pytest.mark.parametrize("scale", [1e-3, 1e3])
def test_the_spectral_norm_is_the_svds_however_close_the_singular_values(noise, scale):
    torch.manual_seed(0)
    matrix = scale * (torch.eye(128) + noise * torch.randn(128, 128))
    expected = np.linalg.norm(matrix.double().numpy(), 2)
    assert solvers.spectral_norm(matrix).item() == pytest.approx(expected, rel=3e-6)


class Pattern:
    """A + I of 12 nodes, of which the last three are coarse."""

    def __init__(self):
        matrix = (adjacency(random_graph(0, 12, 30), "undirected") + np.eye(12)) > 0
        self.dense, self.is_coarse = torch.tensor(matrix).double(), torch.arange(12) >= 9
        csr = sparse.csr_array(matrix)
        self.csr = torch.tensor(csr.indptr).long(), torch.tensor(csr.indices).long()

    def times(self, x, trust):
        return spread(Adjacency.of(*self.csr, self.is_coarse, trust), x)


def normalised(weights):
    scale = weights.sum(dim=1) ** -0.5
    return scale[:, None] * weights * scale


@pytest.mark.parametrize("trust", [1.0, 0.3, 1e-3])
def test_trust_weighs_each_end_of_an_edge_and_has_its_true_gradient(trust):
    pattern, x, goal = Pattern(), *torch.randn(2, 12, 3, dtype=torch.float64)
    inputs = x.requires_grad_(), torch.tensor(trust, dtype=torch.float64, requires_grad=True)
    counts = torch.where(pattern.is_coarse, inputs[1], 1.0)
    expected = normalised(counts[:, None] * pattern.dense * counts) @ x
    torch.testing.assert_close(found := pattern.times(*inputs), expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, inputs, goal) for y in (found, expected)))


def test_with_no_trust_the_real_nodes_are_as_if_alone():
    pattern = Pattern()
    found = pattern.times(torch.eye(12).double(), torch.tensor(1e-16).double())
    torch.testing.assert_close(found[:9, :9], normalised(pattern.dense[:9, :9]))
    assert found[:9, 9:].max() < 1e-7


@pytest.mark.parametrize("training", [True, False])
def test_a_step_never_reads_a_value_on_the_host(training):
    """Tensors on the meta device have none to read."""
    pattern, chosen = Pattern(), SeignnSettings(hidden=4).adapted(9)
    network = Seignn(chosen, InputShape(3), 2).train(training).to("meta")
    batch = torch.ones(12, 3), pattern.is_coarse, torch.arange(5), *pattern.csr
    # Autocast does not know that device.
    with mock.patch.object(torch, "autocast"), torch.profiler.profile() as profiler:
        network(*(tensor.to("meta") for tensor in batch)).sum().backward()
    assert all(parameter.grad is not None for parameter in network.parameters())
    # These would wait on a GPU, to see whether they have failed.
    operations = " ".join(event.key for event in profiler.key_averages())
    assert "linalg_inv_ex" in operations
    assert not re.search("svd|eig|check_errors", operations)


def test_a_trust_that_has_sunk_keeps_the_gradients_finite():
    pattern, network = Pattern(), Seignn(SeignnSettings(hidden=4).adapted(9), InputShape(3), 2)
    network.trust_shift.data.fill_(-100)
    network(torch.randn(12, 3), pattern.is_coarse, torch.arange(5), *pattern.csr).sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in network.parameters())


def test_coarse_nodes_carry_a_class_along_a_path(subgraphs, tmp_path):
    raw = paths_graph(classes=5).write_csv(tmp_path / "toy")
    scores = []
    for enabled in (True, False):
        chosen = {"partition.parts": 50, "coarsen.enabled": enabled, "store.chunk_bytes": "1MiB"}
        subgraphs.run(raw, settings=chosen)
        quickly = {"epochs": 12, "hidden": 32, "batch_size": 256, "learning_rate": 0.01}
        result = subgraphs.trainer("fit", settings=quickly)
        scores.append(result["test"])
        shift = weights_of(result["run"])["trust_shift"]
        assert shift > 0 if enabled else shift == 0
    assert scores[0] >= 0.95
    assert scores[1] < 0.6


@pytest.mark.parametrize(
    "chosen",
    [
        {},
        {"sampler": "cluster", "solver": "neumann"},
        {"sampler": "neighbor", "solver": "iterative"},
        {"sampler": "full", "norm": "frobenius", "layers": 3},
        {"solver": "stochastic", "coarse_trust": 1, "layers": 1},
    ],
)
def test_fit_repeats_and_evaluate_and_predict_agree_with_it(
    subgraphs, graph, raw, tmp_path, chosen
):
    subgraphs.run(raw, settings={"ppr.rows": "all"})
    first, result = (subgraphs.trainer("fit", settings=QUICK | chosen) for _ in range(2))
    assert result["model"] == "seignn"
    torch.testing.assert_close(weights_of(first["run"]), weights_of(result["run"]), rtol=0, atol=0)
    assert subgraphs.trainer("evaluate")["seeds"] == result["seeds"]
    table, test = predictions(subgraphs, tmp_path / "out.csv"), graph.splits["test"]
    assert sorted(table.index) == list(range(graph.nodes))
    assert np.mean(table["prediction"][test] == graph.labels[test, 0]) == result["test"]


def test_several_labels(subgraphs, graph, tmp_path):
    graph.labels = (graph.features[:, :3] > 0).astype(float)
    subgraphs.run(graph.write_csv(tmp_path / "toy"))
    result, test = subgraphs.trainer("fit", settings=QUICK), graph.splits["test"]
    table = predictions(subgraphs, tmp_path / "out.parquet").loc[test].filter(like="probability")
    expected = metrics.f1_score(graph.labels[test], table > result["threshold"], average="micro")
    assert result["test"] == pytest.approx(expected)


@pytest.mark.parametrize("model", ["conv", "seignn"])
def test_scores_by_degree(subgraphs, tmp_path, model):
    graph = random_graph(0, targets=120)
    subgraphs.invoke("pipeline", "run", "--dataset", graph.write_csv(tmp_path / "toy"))
    subgraphs.trainer("fit", "--model", model, settings=QUICK)
    groups = subgraphs.trainer("evaluate", "--by-degree")["by_degree"]
    predicted = predictions(subgraphs, tmp_path / "out.csv")["prediction"]
    degrees = adjacency(graph, "undirected").sum(axis=1)
    test = graph.splits["test"]
    is_right = predicted[test].to_numpy() == graph.labels[test, 0]
    assert np.mean([group["test"] for group in groups]) == pytest.approx(is_right.mean())
    for group, own in zip(groups, np.sort(degrees[test]).reshape(5, 8), strict=True):
        assert (group["min_degree"], group["max_degree"], group["nodes"]) == (own[0], own[-1], 8)
        # Which nodes of its lowest and its highest degree a group gets is left to chance.
        surely = is_right[(own[0] < degrees[test]) & (degrees[test] < own[-1])]
        possibly = is_right[(own[0] <= degrees[test]) & (degrees[test] <= own[-1])]
        assert surely.sum() <= 8 * group["test"] <= possibly.sum()
        assert (~surely).sum() <= 8 * (1 - group["test"]) <= (~possibly).sum()


def test_a_sample_of_the_nodes_can_be_scored(subgraphs, graph, raw, tmp_path):
    graph.labels = np.random.default_rng(0).integers(2, size=(graph.nodes, 3))
    subgraphs.run(graph.write_csv(raw), settings={"ppr.top_k": 4})
    result = subgraphs.trainer("fit", settings=QUICK | {"scored_nodes": 4})
    bundle = Bundle(subgraphs.bundle())
    sample = bundle.array("node_index")[scored_rows(bundle, Split.TEST, 4)]
    table = predictions(subgraphs, tmp_path / "out.parquet").loc[sample].filter(like="probability")
    loss = metrics.log_loss(graph.labels[sample].ravel(), table.to_numpy().ravel())
    assert result["test_loss"] == pytest.approx(loss, rel=1e-5)
    assert (result["valid_nodes"], result["test_nodes"]) == (4, 4)
    assert subgraphs.trainer("evaluate")["seeds"] == result["seeds"]


def test_bad_usage_is_explained(subgraphs, raw):
    subgraphs.run(raw)
    for solver, least in (("chebyshev", 0.25), ("stochastic", 0.64)):
        chosen = {"solver": solver, "continuation": least - 0.01}
        assert f"up to {least}" in subgraphs.trainer("fit", settings=chosen, status=2)
    diverging = QUICK | {"learning_rate": 1e20, "batch_size": 1}
    assert "no longer finite" in subgraphs.trainer("fit", settings=diverging, status=1)
    wrong_kind = ["fit", "--model", "conv", "--bundle", subgraphs.bundle()]
    assert "conv reads a hops bundle" in subgraphs.trainer(*wrong_kind, status=2)
