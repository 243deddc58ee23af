"""The models against their equations, and the metrics against scikit-learn."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from trainer.batches import Batch
from trainer.bundle import Manifest
from trainer.metrics import Scorer
from trainer.models import MODELS
from trainer.models.scaling import HopScaling
from trainer.models.sequence import SequenceSettings

MANIFEST = Manifest(
    kind="hops",
    fingerprint="",
    task="multiclass",
    classes=[0, 1, 2],
    feature_names=list("abcde"),
    binary_features=False,
    num_nodes=9,
    settings={"neighbor2seq.hops": 3},
    files={},
)


def random_model(name, **settings):
    """The model, its parameters as NumPy, some hops, and their first layer done by hand."""
    torch.manual_seed(0)
    model_type = MODELS[name]
    model = model_type(
        model_type.settings_type(hidden=6, inputs="raw", dropout=0.5, **settings), MANIFEST
    )
    weights = {key: p.data.normal_().double().numpy() for key, p in model.named_parameters()}
    hops, encoded = torch.randn(9, 4, 5), []
    for hop in range(4):
        mapped = hops[:, hop].numpy() @ weights["weight"][hop] + weights["bias"][hop]
        normal = (mapped - mapped.mean(1, keepdims=True)) / np.sqrt(mapped.var(1)[:, None] + 1e-5)
        encoded.append((normal * weights["norm_gain"][hop] + weights["norm_bias"][hop]).clip(0))
    logits = model.eval()(hops, torch.ones(9, 4)).detach()
    return weights, np.stack(encoded, axis=1), logits


def classify(weights, pooled):
    return pooled @ weights["classifier.weight"].T + weights["classifier.bias"]


@pytest.mark.parametrize("size", [1, 3, 7])
def test_conv_follows_its_equation(size):
    weights, encoded, logits = random_model("conv", kernel_size=size)

    def convolve(sequence, layer):
        kernel, bias = (weights[f"convolutions.{layer}.{part}"] for part in ("weight", "bias"))
        kernel, bias = 0.1 * kernel, 0.1 * bias
        kernel[:, :, size // 2] += np.eye(6)
        padded = np.pad(sequence, [(0, 0), (size // 2, size // 2), (0, 0)])
        return bias + sum(padded[:, tap : tap + 4] @ kernel[:, :, tap].T for tap in range(size))

    expected = classify(weights, convolve(convolve(encoded, 0).clip(0), 2).mean(axis=1))
    np.testing.assert_allclose(logits, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("positional", [True, False])
def test_attn_follows_its_equation(positional):
    weights, keys, logits = random_model("attn", positional=positional)
    for hop in range(4 * positional):
        for pair in range(3):
            angle = hop / 10_000 ** (2 * pair / 6)
            keys[:, hop, 2 * pair : 2 * pair + 2] += np.sin(angle), np.cos(angle)
    attention = np.exp(keys @ weights["query"] / np.sqrt(6))[:, :, None]
    expected = classify(weights, (attention * keys).sum(axis=1) / attention.sum(axis=1))
    np.testing.assert_allclose(logits, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("binary", [True, False])
def test_scaling_gives_standardised_means_and_log_mass(binary):
    rng = np.random.default_rng(0)
    mass = np.stack([np.ones(500), 10 ** rng.uniform(0, 30, 500)], axis=1)
    means = rng.normal([40, 5e4, 0.1], [10, 2e4, 0], size=(500, 2, 3))
    inputs = [torch.tensor(x, dtype=torch.float32) for x in (means * mass[:, :, None], mass)]
    scaling = HopScaling(2, 3, binary_features=binary)
    scaling.fit(Batch(None, pair) for pair in zip(*(x.split(77) for x in inputs), strict=True))
    scaled = scaling(*inputs).numpy()

    def standardise(values):
        return (values - values.mean(0)) / values.std(0)

    if binary:
        np.testing.assert_allclose(scaled[:, :, :3], means, rtol=1e-6)
    else:
        np.testing.assert_allclose(scaled[:, :, :2], standardise(means[:, :, :2]), atol=1e-5)
        assert not scaled[:, :, 2].any()  # A constant column's rounding errors are not blown up.
    np.testing.assert_allclose(scaled[:, 1, 3], standardise(np.log(mass[:, 1])), atol=1e-5)
    assert not scaled[:, 0, 3].any()
    assert scaling(torch.zeros(1, 2, 3), torch.zeros(1, 2)).isfinite().all()


@given(seed=st.integers(0, 999), rows=st.integers(2, 200), levels=st.sampled_from([1, 3, 1000]))
def test_metrics_match_scikit_learn(seed, rows, levels):
    rng = np.random.default_rng(seed)
    logits = (rng.integers(levels, size=(rows, 4)) - levels // 2).astype(np.float32)  # With ties.
    labels = rng.integers(2, size=(rows, 4))
    labels[:2, 0] = 0, 1

    def ours(task, logits, labels):
        scorer = Scorer(task)
        for batch in zip(*(torch.tensor(x).split(33) for x in (logits, labels)), strict=True):
            scorer.add(*batch)
        return scorer.scores()

    binary, margin = ours("binary", logits[:, :2], labels[:, 0]), logits[:, 1] - logits[:, 0]
    assert binary["roc_auc"] == pytest.approx(metrics.roc_auc_score(labels[:, 0], margin))
    precision = metrics.average_precision_score(labels[:, 0], margin)
    assert binary["average_precision"] == pytest.approx(precision)
    micro_f1 = metrics.f1_score(labels, logits > 0, average="micro")
    assert ours("multilabel", logits, labels)["micro_f1"] == pytest.approx(micro_f1)
    accuracy = metrics.accuracy_score(labels[:, 1], logits.argmax(axis=1))
    assert ours("multiclass", logits, labels[:, 1])["accuracy"] == pytest.approx(accuracy)


def test_batch_size_patience_and_dropout_adapt_unless_they_are_set():
    small, large = SequenceSettings().adapted(140), SequenceSettings().adapted(1_200_000)
    assert small.batch_size < 140 < 2048 <= large.batch_size
    assert small.patience > 4 * large.patience
    assert (small.dropout, large.dropout) == (0.85, 0.26)
    given = SequenceSettings(batch_size=7, patience=9, dropout=0).adapted(1000)
    assert (given.batch_size, given.patience, given.dropout) == (7, 9, 0)
