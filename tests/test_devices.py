"""Other devices and precisions against float32 on the CPU."""

import json
import os
import re
import shlex
import subprocess
import sys
import warnings
from itertools import cycle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from hopmill.bundle import Bundle, Split
from hopmill.errors import InputError
from tests.support.commands import BOTH_BUNDLES, Hopmill, assignments
from tests.support.graphs import random_graph
from tests.test_resume import failing_after
from trainer import api, devices
from trainer.data.hop_files import HopFiles
from trainer.data.hop_inputs import HopLoader, HopSettings
from trainer.data.subgraph_inputs import SubgraphLoader, SubgraphSettings
from trainer.runs.folder import Run
from trainer.training import catalog
from trainer.training.loop import Loop
from trainer.training.state import Control

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)
TASKS = ["binary", "multiclass", "multilabel"]
MODELS = [model for model in catalog.MODELS if model != "trees"]  # Those stay on the CPU.


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """A dataset of each task, with both bundles."""
    folder, graph = tmp_path_factory.mktemp("devices"), random_graph(0, 300, 900, 8, targets=300)
    hopmill, signs = Hopmill(folder / "root"), (graph.features[:, :3] > 0).astype(float)
    for name, labels, chosen in [
        ("multiclass", signs.sum(axis=1, keepdims=True), {}),
        ("binary", signs[:, :1], {"neighbor2seq.dtype": "float16"}),
        ("multilabel", signs, {"inductive": True}),
    ]:
        graph.labels = labels.copy()
        graph.labels[graph.splits["train"][:4]] = np.nan  # For self-training.
        chosen |= {"neighbor2seq.label_hops": 2, "store.chunk_bytes": "1MB"}
        hopmill.run(graph.write_binary(folder / name), *BOTH_BUNDLES, settings=chosen)
    return hopmill


def fit_options(model, dataset="multiclass", **chosen):
    """With no random draws but the first weights, which are made on the CPU."""
    chosen = {"epochs": 3, "batch_size": 32, "learning_rate": 0.01, "averaging": 0} | chosen
    chosen |= {"hidden": 16, "dropout": 0} if model != "sgc" else {}
    chosen |= {"rounds": 5} if model == "auto" else {}
    chosen |= {"self_training": 1} if model == "gamlp" else {}
    chosen |= {"solver": "neumann"} if model == "seignn" else {}
    return ["fit", "--dataset", dataset, "--model", model, *assignments(chosen)]


def assert_scores_agree(found, expected, rel):
    for key in ("valid_loss", "test_loss"):
        assert found[key] == pytest.approx(expected[key], rel=rel)


def test_a_mock_device_gives_the_cpus_results(built, tmp_path):
    cases = [
        fit_options("conv", "binary", loading="background", class_weights="sqrt"),
        fit_options("attn", loading="device", shuffle="blocks", class_weights="balanced"),
        fit_options("gamlp", "multilabel", loading="foreground", class_weights="sqrt"),
        fit_options("sign", "multilabel"),
        fit_options("auto", "binary"),
        fit_options("mlp", "binary", inputs="raw"),
        fit_options("sgc", self_training=1, loading="background"),
        fit_options("seignn", "multilabel", loading="background", epochs=1),
        fit_options("seignn", "binary", loading="device", sampler="neighbor", epochs=1),
    ]
    lines = [[*case, "--out", tmp_path / str(index)] for index, case in enumerate(cases)]
    predict = ["predict", tmp_path / "0", "--embeddings", "--output"]
    common = ["--root", built.root, "--device", "other"]
    script = "".join(
        shlex.join(map(str, [*line, *common])) + "\n"
        for line in [*lines, [*predict, tmp_path / "other.csv"]]
    )
    command = [sys.executable, "-m", "tests.support.other_device"]
    ran = subprocess.run(
        command, input=script, text=True, capture_output=True, cwd=Path(__file__).parents[1]
    )
    assert ran.returncode == 0, ran.stderr
    assert "built on the device" in ran.stderr
    for index, case in enumerate(cases):
        found = json.loads((tmp_path / str(index) / "metrics.json").read_text())
        assert found["hardware"]["device"] == "other:0"
        assert_scores_agree(found, built.trainer(*case), rel=1e-3)
    built.invoke("trainer", *predict, tmp_path / "cpu.csv")
    tables = (pd.read_csv(tmp_path / name) for name in ("other.csv", "cpu.csv"))
    pd.testing.assert_frame_equal(*tables, atol=1e-4)


def assert_curves_agree(found, expected, rel):
    """Epoch by epoch, as rounding can change which of two close ones is kept."""
    curves = (
        [epoch["valid_loss"] for epoch in Run(Path(result["run"])).history(0)]
        for result in (found, expected)
    )
    np.testing.assert_allclose(*curves, rtol=rel)


@pytest.mark.parametrize(("model", "dataset"), list(zip(MODELS, cycle(TASKS), strict=False)))
def test_mixed_precision_trains_to_nearly_the_same_float32_model(built, model, dataset):
    exact = built.trainer(*fit_options(model, dataset))
    assert exact["speed"]["precision"] == "float32"
    for precision in ("bfloat16", "float16"):
        mixed = built.trainer(*fit_options(model, dataset, precision=precision))
        assert mixed["speed"]["precision"] == precision
        assert mixed["test_loss"] != exact["test_loss"]
        assert_curves_agree(mixed, exact, rel=0.1)
        assert built.trainer("evaluate")["seeds"] == mixed["seeds"]


@pytest.mark.parametrize(
    ("is_native", "batch_size", "dtype"),
    [(True, 512, "bfloat16"), (True, 256, "float32"), (False, 512, "float32")],
)
def test_a_cpu_mixes_precision_where_it_gains(built, monkeypatch, is_native, batch_size, dtype):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: is_native)
    result = built.trainer(*fit_options("conv", epochs=1, batch_size=batch_size))
    assert result["speed"]["precision"] == dtype


def test_a_users_module_stays_in_float32_on_a_cpu(built, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    module, dtypes = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(4 * 9, 4)), set()
    module.register_forward_hook(lambda _, __, outputs: dtypes.add(outputs.dtype))
    api.fit(module, built.bundle("multiclass"), epochs=1, batch_size=512)
    assert dtypes == {torch.float32}


def test_an_epoch_that_is_cut_short_is_projected_to_a_whole_one(built, monkeypatch):
    monkeypatch.setattr(Control, "is_time_up", lambda _: True)
    result = built.trainer(*fit_options("sgc", batch_size=12))  # Of 96 training rows.
    (epoch,) = Run(Path(result["run"])).history(0)
    assert result["speed"]["epoch_seconds"] == pytest.approx(8 * epoch["seconds"])


def test_the_gpu_benchmark_needs_only_bundles_and_the_trainer(built, tmp_path):
    for module in ("dask", "zarr", "numba"):
        (tmp_path / f"{module}.py").write_text("raise ImportError")
    bundles = built.root / "multiclass" / "bundles"
    options = [f"--{kind}={bundles / kind}" for kind in ("hops", "subgraphs")]
    script = "from benchmarks.cuda import *; CONV['hidden'] = 8; BRIEFLY['epochs'] = 1; main()"
    said = subprocess.check_output(
        [sys.executable, "-c", script, "--device=cpu", *options],
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        cwd=Path(__file__).parents[1],
        text=True,
    )
    assert len(re.findall("^met: .* differ by", said, re.MULTILINE)) == 7 * 5
    assert "The plain form" in said


@pytest.mark.parametrize(("generation", "dtype"), [(6, "float32"), (7, "float16"), (9, "bfloat16")])
def test_precision_and_room_follow_the_cuda_device(monkeypatch, generation, dtype):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (generation, 0))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (8 * 10**9, 24 * 10**9))
    assert devices.choose_precision("auto", CUDA, False) == dtype
    assert devices.should_keep(3 * 10**9, CUDA, "auto")
    assert not devices.should_keep(5 * 10**9, CUDA, "auto")


@pytest.mark.parametrize(
    ("model", "chosen", "advice"),
    [
        ("conv", {"loading": "device"}, "With loading=background"),
        ("seignn", {"sampler": "cluster"}, "partition.parts"),
    ],
)
def test_running_out_of_device_memory_says_what_to_lower(
    built, tmp_path, monkeypatch, model, chosen, advice
):
    command = [*fit_options(model, **chosen), "--out", tmp_path / "run"]
    error = torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
    with monkeypatch.context() as patch:
        patch.setattr(Loop, "_step", failing_after(0, None, error))
        said = built.trainer(*command, status=1)
    assert "Lower the setting batch_size from 32, or hidden from 16" in said
    assert advice in said
    assert built.trainer(*command, settings={"batch_size": 16})["test"]  # In the same folder.
    monkeypatch.setattr("trainer.results.predict.finite_outputs", failing_after(0, None, error))
    assert "--device, such as cpu" in built.predict(tmp_path / "out.csv", status=1)


OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 12040). Please update."


@pytest.mark.parametrize(
    ("device", "error", "advice"),
    [
        ("cuda", RuntimeError(OLD_DRIVER), "--index-url https://download.pytorch.org/whl/cu126"),
        (None, RuntimeError("CUDA error: no kernel image is available"), "another wheel"),
        ("mps", TypeError("Cannot convert a MPS Tensor to float64 dtype"), "--device cpu"),
    ],
)
def test_a_device_that_cannot_work_is_refused_with_its_cure(monkeypatch, device, error, advice):
    """On mocks of such devices: each fails only at what the real one cannot do."""

    class Probe:
        def __init__(self, _size, dtype=torch.float32, device=None):
            if device == "mps" and dtype == torch.float64:
                raise error
            self.device = device

        def __add__(self, _other):
            if self.device == "cuda":
                raise error
            return self

    monkeypatch.setattr(torch, "ones", Probe)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with pytest.raises(InputError, match=advice) as refusal:
        devices.choose_device(device)
    assert ("--device cpu" in str(refusal.value)) == (device == "mps")


def test_an_old_driver_is_named_when_the_cpu_is_taken_instead(monkeypatch, capsys):
    def is_available():
        warnings.warn(f"CUDA initialization: {OLD_DRIVER}", stacklevel=1)
        return False

    monkeypatch.setattr(torch.cuda, "is_available", is_available)
    assert devices.choose_device(None) == CPU
    assert re.search("too old.*install a wheel.*Using the CPU", capsys.readouterr().err)


@pytest.mark.parametrize(("side", "place"), [("DEVICE", "cuda:0"), ("HOST", "cpu")])
def test_cudnn_9_running_out_of_memory_is_explained(side, place):
    error = RuntimeError(f"cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_{side}_ALLOCATION_FAILED")
    with (
        pytest.raises(devices.DeviceMemoryError, match=f"Out of memory on {place}. Lower it"),
        devices.explaining_memory(CUDA, "Lower it."),
    ):
        raise error


@pytest.mark.cuda
@pytest.mark.parametrize("loading", ["device", "background", "foreground"])
@pytest.mark.parametrize("kind", ["hops", "subgraphs"])
def test_cuda_batches_are_the_cpus(built, kind, loading):
    bundle = Bundle(built.root / "binary" / "bundles" / kind)
    rows = bundle.labelled_rows(Split.TRAIN)

    def batches(device):
        if kind == "hops":
            files = HopFiles(bundle, range(4), 2, device)
            source = HopLoader(files, lambda *x: x, HopSettings(loading=loading), rows)
        else:
            source = SubgraphLoader(bundle, lambda *x: x, device, SubgraphSettings(loading=loading))
        copies = []
        for batch in source(rows, 7, np.random.default_rng(0)):
            tensors = *batch.tensors, batch.labels
            assert all(tensor.device == device for tensor in tensors)
            if device == CUDA:  # The batch is then freed, and its memory wanted, before it is read.
                torch.cuda._sleep(10**7)
            copies.append([tensor.clone() for tensor in tensors])
        return copies

    torch.testing.assert_close(batches(CUDA), batches(CPU), check_device=False)


@pytest.mark.cuda
@pytest.mark.parametrize(("precision", "rel"), [("float32", 0.02), ("auto", 0.1), ("float16", 0.1)])
@pytest.mark.parametrize("dataset", TASKS)
@pytest.mark.parametrize("model", MODELS)
def test_cuda_trains_as_the_cpu_does_and_its_checkpoint_scores_the_same_there(
    built, model, dataset, precision, rel
):
    expected = built.trainer(*fit_options(model, dataset), "--device", "cpu")
    found = built.trainer(*fit_options(model, dataset, precision=precision))
    assert found["hardware"]["device"] == torch.cuda.get_device_name()
    assert found["hardware"]["peak_device_bytes"] > 0
    assert_curves_agree(found, expected, rel)
    assert_scores_agree(built.trainer("evaluate", "--device", "cpu"), found, rel=5e-3)


@pytest.mark.cuda
def test_a_fit_that_began_on_cuda_ends_on_a_cpu(built, tmp_path, monkeypatch):
    command = [*fit_options("sign", precision="float32"), "--out", tmp_path / "run"]
    with monkeypatch.context() as patch:
        patch.setattr(Loop, "_validate", failing_after(1, Loop._validate, KeyboardInterrupt()))
        built.trainer(*command, status=1)
    expected = built.trainer(*fit_options("sign"), "--device", "cpu")
    assert_curves_agree(built.trainer(*command, "--device", "cpu"), expected, rel=0.02)
