"""The models against their equations, in NumPy."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import softmax

from benchmarks.plain_conv import PlainConv
from hopmill.bundle import FileRecord, Manifest
from trainer.data.inputs import InputShape
from trainer.data.scaling import HopScaling, Moments, means_and_log_mass
from trainer.models.base import Dropout, EncoderSettings
from trainer.models.neighbor2seq import Conv, ConvSettings
from trainer.training.catalog import MODELS

MANIFEST = Manifest(
    kind="hops",
    fingerprint="",
    task="multiclass",
    classes=[0, 1, 2],
    feature_names=list("abcde"),
    binary_features=False,
    num_nodes=9,
    settings={},
    files={
        f"{name}.npy": FileRecord(shape=(), dtype="float32", size_bytes=0, crc32=0)
        for name in ("hop_1", "hop_2", "hop_3", "label_hop_1", "label_hop_2")
    },
)


class Random:
    """A model with random weights, some inputs, and its shared layers done by hand."""

    def __init__(self, name, label_hops=0, **settings):
        given = {"inputs": "raw", "label_hops": label_hops} | settings
        given |= {"hidden": 6} if name != "sgc" else {}
        learner = MODELS[name].new_learner(
            MODELS[name].settings_type(**given).adapted(9), MANIFEST, 0
        )
        model, length = learner.network.eval(), learner.inputs.shape.length
        self.weights = {
            key: p.data.normal_().double().numpy() for key, p in model.named_parameters()
        }
        inputs = [torch.randn(9, length, 5), torch.randn(9, 2, 4)][: 1 + bool(label_hops)]
        self.hops, *self.labels = (x.numpy() for x in inputs)
        self.logits, self.attention = model(*inputs).detach(), model.attention(*inputs)

    def linear(self, name, x):
        return x @ self.weights[f"{name}.weight"].T + self.weights[f"{name}.bias"]

    def encode(self, name, hops):
        weight, bias, gain, shift = (
            self.weights[f"{name}.{part}"] for part in ("weight", "bias", "norm_gain", "norm_bias")
        )
        by_hop = (
            normalised(hops[:, hop] @ weight[hop] + bias[hop]) * gain[hop] + shift[hop]
            for hop in range(hops.shape[1])
        )
        return np.stack([*by_hop], axis=1).clip(0)

    def assert_ends_with(self, pooled, residual_layers=0):
        for labels in self.labels:
            pooled = pooled + self.encode("label_encoder", labels.reshape(9, 1, 8))[:, 0]
        for layer in (f"residuals.{index}" for index in range(residual_layers)):
            gain, shift = self.weights[f"{layer}.norm.weight"], self.weights[f"{layer}.norm.bias"]
            pooled = pooled + (
                normalised(self.linear(f"{layer}.linear", pooled)) * gain + shift
            ).clip(0)
        np.testing.assert_allclose(
            self.logits, self.linear("classifier", pooled), rtol=1e-4, atol=1e-4
        )


def normalised(x):
    return (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)


@pytest.mark.parametrize(("size", "label_hops"), [(1, 0), (3, 2), (7, 0)])
def test_conv_follows_its_equation(size, label_hops):
    model = Random("conv", label_hops, kernel_size=size)

    def convolve(sequence, layer):
        kernel, bias = (model.weights[f"convolutions.{layer}.{p}"] for p in ("weight", "bias"))
        kernel, bias = 0.1 * kernel, 0.1 * bias
        kernel[:, :, size // 2] += np.eye(6)
        padded = np.pad(sequence, [(0, 0), (size // 2, size // 2), (0, 0)])
        return bias + sum(padded[:, tap : tap + 4] @ kernel[:, :, tap].T for tap in range(size))

    encoded = model.encode("encoder", model.hops)
    model.assert_ends_with(convolve(convolve(encoded, 0).clip(0), 2).mean(axis=1))


@settings(max_examples=25)
@given(
    batch=st.integers(1, 40),
    length=st.integers(1, 6),
    size=st.sampled_from([1, 3, 5, 9]),
    outputs=st.sampled_from([1, 5, 9]),
)
def test_conv_has_the_outputs_and_gradients_of_stock_layers(batch, length, size, outputs):
    torch.manual_seed(0)
    chosen = ConvSettings(hidden=6, kernel_size=size, dropout=0)
    conv = Conv(chosen, InputShape(3, length), outputs).double()
    for parameter in conv.parameters():
        parameter.data.normal_()
    plain = PlainConv(conv).double()
    hops = torch.randn(batch, length, 3, dtype=torch.float64, requires_grad=True)

    def results(network):
        found = network(hops)
        inputs = hops, *network.convolutions.parameters(), *network.classifier.parameters()
        return found, *torch.autograd.grad(found.square().sum(), inputs)

    torch.testing.assert_close(results(conv), results(plain), rtol=1e-4, atol=1e-3)
    torch.testing.assert_close(conv.classifier(conv.embed(hops)), conv(hops))


@pytest.mark.parametrize("positional", [True, False])
def test_attn_follows_its_equation(positional):
    model = Random("attn", positional=positional)
    keys = model.encode("encoder", model.hops)
    for hop in range(4 * positional):
        for pair in range(3):
            angle = hop / 10_000 ** (2 * pair / 6)
            keys[:, hop, 2 * pair : 2 * pair + 2] += np.sin(angle), np.cos(angle)
    attention = softmax(keys @ model.weights["query"] / np.sqrt(6), axis=1)
    np.testing.assert_allclose(model.attention.detach(), attention, atol=1e-5)
    model.assert_ends_with(np.einsum("bl,blh->bh", attention, keys))


def test_mlp_follows_its_equation():
    model = Random("mlp", residual_layers=2)
    assert model.hops.shape[1] == 1
    model.assert_ends_with(model.encode("encoder", model.hops)[:, 0], residual_layers=2)


@pytest.mark.parametrize("label_hops", [0, 2])
def test_sgc_follows_its_equation(label_hops):
    model = Random("sgc", label_hops)
    side_by_side = np.hstack([x.reshape(9, -1) for x in (model.hops, *model.labels)])
    assert side_by_side.shape[1] == 5 + 4 * label_hops
    np.testing.assert_allclose(model.logits, model.linear("classifier", side_by_side), atol=1e-5)


def test_sign_follows_its_equation():
    model = Random("sign", label_hops=2, residual_layers=1)
    side_by_side = model.encode("encoder", model.hops).reshape(9, 1, 4 * 6)
    model.assert_ends_with(model.encode("joint", side_by_side)[:, 0], residual_layers=1)


def test_gamlp_follows_its_equation():
    model = Random("gamlp", label_hops=2, residual_layers=1)
    own = model.linear("key_and_reference", model.hops)[..., :16]
    reference = model.linear("key_and_reference", model.hops.mean(axis=1, keepdims=True))[..., 16:]
    scores = np.tanh(own + reference) @ model.weights["query"] + model.weights["hop_bias"]
    attention = softmax(scores, axis=1)
    assert np.ptp(attention, axis=0).min() > 0.01  # Each node has its own.
    mixed = np.einsum("bl,blf->bf", attention, model.hops)[:, None]
    model.assert_ends_with(model.encode("encoder", mixed)[:, 0], residual_layers=1)


@pytest.mark.parametrize("share", [0.001, 0.3, 0.9])
def test_dropout_drops_its_share_independently_and_keeps_the_mean(share):
    torch.manual_seed(0)
    ones = torch.ones(3, 200_001).T
    dropped = Dropout(share)(ones)
    error = 4 * (share * (1 - share) / ones.numel()) ** 0.5
    assert (dropped == 0).float().mean() == pytest.approx(share, abs=error)
    assert dropped.max() == pytest.approx(1 / (1 - share), rel=1e-3)
    quarters = dropped.ravel()[:600_000].reshape(-1, 4).T  # Those that come of one draw.
    assert (torch.corrcoef(quarters) - torch.eye(4)).abs().max() < 0.02
    assert Dropout(share).eval()(ones) is ones


@pytest.mark.parametrize("binary", [True, False])
def test_scaling_gives_standardised_means_and_log_mass(binary):
    rng = np.random.default_rng(0)
    mass = np.stack([np.ones(500), 10 ** rng.uniform(0, 30, 500)], axis=1)
    means = rng.normal([40, 5e4, 0.1], [10, 2e4, 0], size=(500, 2, 3))
    inputs = [torch.tensor(x, dtype=torch.float32) for x in (means * mass[:, :, None], mass)]
    scaling, moments = HopScaling(2, 3, are_shares=binary), Moments()
    for batch in means_and_log_mass(*inputs).split(77):
        moments.add(batch)
    scaling.fit(moments)
    scaled = scaling.standardise_(means_and_log_mass(*inputs)).numpy()

    def standardise(values):
        return (values - values.mean(0)) / values.std(0)

    if binary:
        np.testing.assert_allclose(scaled[:, :, :3], means, rtol=1e-6)
    else:
        np.testing.assert_allclose(scaled[:, :, :2], standardise(means[:, :, :2]), atol=1e-5)
        assert not scaled[:, :, 2].any()  # A constant column's rounding errors are not blown up.
    np.testing.assert_allclose(scaled[:, 1, 3], standardise(np.log(mass[:, 1])), atol=1e-5)
    assert not scaled[:, 0, 3].any()
    assert not means_and_log_mass(torch.zeros(1, 2, 3), torch.zeros(1, 2)).any()


def test_batch_size_patience_and_dropout_adapt_unless_they_are_set():
    small, large = EncoderSettings().adapted(140), EncoderSettings().adapted(1_200_000)
    assert small.batch_size < 140 < 2048 <= large.batch_size
    assert small.patience > 4 * large.patience
    assert (small.dropout, large.dropout) == (0.85, 0.26)
    assert EncoderSettings(metric="r2").adapted(140).dropout == 0.21
    given = EncoderSettings(batch_size=7, patience=9, dropout=0).adapted(1000)
    assert (given.batch_size, given.patience, given.dropout) == (7, 9, 0)
