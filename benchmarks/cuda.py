"""Checks a GPU against the CPU, times the papers' recipes on it, and profiles their steps.

python -m benchmarks.cuda [--hops BUNDLE] [--subgraphs BUNDLE] [--device D]

Given bundles, it needs only the trainer's dependencies. Without, it runs the pipeline for synthetic
ones of papers100M's and products' sizes, which are those that the targets are for.
"""

import argparse
import shutil
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from statistics import median

import torch
from torch.nn import functional
from torch.utils.data import DataLoader

from benchmarks.device_checks import check_network
from benchmarks.harness import (
    PAPERS100M_RECIPE,
    PAPERS_ROWS,
    Command,
    conclude,
    papers_bundle,
    scratch,
)
from benchmarks.plain_conv import PlainConv, StockRows
from hopmill.bundle import Bundle
from hopmill.limits import core_limit
from trainer.devices import choose_device
from trainer.experiments import recipes
from trainer.training.catalog import MODELS, Setup
from trainer.training.state import Control, OutOfTimeError

GB = 10**9
MOST_WORKERS = 16
NETWORKS = {"hops": ("conv", "attn", "mlp", "sgc", "sign", "gamlp"), "subgraphs": ("seignn",)}
CONV = recipes.named(PAPERS100M_RECIPE).settings_of("conv") | {"label_hops": 0}
SEIGNN = recipes.named("seignn-products").settings_of("seignn")
BRIEFLY = {"epochs": 4, "scored_nodes": 20_000}
# These bound the whole command to under 10 minutes, however slow the device is.
FIT_MINUTES, PLAIN_SECONDS = 1, 30
PROFILED_EPOCHS, PROFILED_SECONDS, PROFILED_LINES = 2, 10, 12


def fit(root: Path, bundle: Bundle, device: str, model: str, settings: dict) -> tuple[float, int]:
    """An epoch's seconds, and the device's peak bytes, in a process of its own."""
    options = ["--bundle", bundle.path, "--root", root, "--device", device, "--model", model]
    options += ["--recipe", "none", "--minutes", FIT_MINUTES]
    options += [f"--set={key}={value}" for key, value in (settings | BRIEFLY).items()]
    report = Command("trainer", "fit", *options).finish().report
    speed, hardware = report["speed"], report["hardware"]
    peak_bytes = hardware["peak_device_bytes"] or 0
    print(
        f"{model}, loading={settings.get('loading', 'auto')}, on {hardware['device']} in "
        f"{speed['precision']}: {speed['epoch_seconds']:.2f} s an epoch, "
        f"{speed['waiting_share']:.0%} of it waiting for data, {peak_bytes / GB:.1f} GB; "
        f"valid {report['valid']:.3f} after {report['seeds'][0]['epochs']} epochs",
        flush=True,
    )
    return speed["epoch_seconds"], peak_bytes


def plain_epoch_seconds(bundle: Bundle, device: torch.device) -> float:
    """Of the paper's form in float32, with a stock DataLoader. A long epoch is projected."""
    setup = Setup(MODELS["conv"], CONV | {"inputs": "raw"}, bundle, device)
    learner = setup.model.new_learner(setup.settings, bundle.manifest, seed=0)
    rows = setup.data.train_rows
    network = PlainConv(learner.network).to(device)
    optimizer = torch.optim.Adam(network.parameters(), CONV["learning_rate"])
    # Each worker holds a few batches in shared memory, of which a container may have little.
    worker_bytes = 3 * 4 * CONV["batch_size"] * learner.inputs.shape.values
    workers = min(core_limit(), MOST_WORKERS, shutil.disk_usage("/dev/shm").free // worker_bytes)
    loader = DataLoader(
        StockRows(setup.data.train_bundle.path, learner.inputs.hops, rows),
        CONV["batch_size"],
        shuffle=True,
        num_workers=workers,
        pin_memory=device.type == "cuda",
        persistent_workers=workers > 0,
    )
    epochs, deadline = [], time.perf_counter() + PLAIN_SECONDS
    while len(epochs) < BRIEFLY["epochs"] and (started := time.perf_counter()) < deadline:
        seen = 0
        for hops, labels in loader:
            outputs = network(hops.to(device, torch.float32, non_blocking=True))
            loss = functional.cross_entropy(outputs, labels.to(device, torch.int64))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            seen += len(labels)
            if time.perf_counter() > deadline:
                break
        loss.item()  # It waits for the device.
        epochs.append((time.perf_counter() - started) * len(rows) / seen)
    return median(epochs)


def profile(model: str, settings: dict, bundle: Bundle, device: torch.device) -> None:
    setup = Setup(MODELS[model], settings | BRIEFLY | {"epochs": PROFILED_EPOCHS}, bundle, device)
    learner = setup.model.new_learner(setup.settings, bundle.manifest, seed=0).to(device)
    learner.inputs.fit(setup.data.train_bundle, setup.data.train_rows)
    with setup.working(), torch.profiler.profile() as profiler, suppress(OutOfTimeError):
        learner.fit(setup.data, Control(model, deadline=time.monotonic() + PROFILED_SECONDS))
    key = "self_device_time_total" if device.type == "cuda" else "self_cpu_time_total"
    print(f"{model}:\n{profiler.key_averages().table(sort_by=key, row_limit=PROFILED_LINES)}")


def has_targets(bundle: Bundle, device: torch.device) -> bool:
    """They are for a GPU, and would mean nothing on a small bundle."""
    return device.type == "cuda" and bundle.num_rows >= PAPERS_ROWS


def measure_conv(root: Path, bundle: Bundle, device: torch.device) -> dict[str, bool]:
    kept, _ = fit(root, bundle, str(device), "conv", CONV | {"loading": "device"})
    streamed, peak_bytes = fit(root, bundle, str(device), "conv", CONV | {"loading": "background"})
    plain = plain_epoch_seconds(bundle, device)
    print(f"The plain form: {plain:.2f} s an epoch, {plain / streamed:.1f} times conv's, streamed")
    profile("conv", CONV, bundle, device)
    if not has_targets(bundle, device):
        return {}
    return {
        "conv takes under 1 s an epoch with its rows on the device": kept < 1,
        "conv takes under 2 s an epoch streamed": streamed < 2,
        "conv, streamed, uses under 4 GB of the GPU": peak_bytes < 4 * GB,
    }


def measure_seignn(root: Path, bundle: Bundle, device: torch.device) -> dict[str, bool]:
    seconds, peak_bytes = fit(root, bundle, str(device), "seignn", SEIGNN)
    profile("seignn", SEIGNN, bundle, device)
    if not has_targets(bundle, device):
        return {}
    return {
        "seignn takes under 3 s an epoch": seconds < 3,
        "seignn uses under 10 GB of the GPU": peak_bytes < 10 * GB,
    }


def synthetic_bundles(root: Path) -> list[Path]:
    job = ["--dataset", "synthetic:products", "--root", root, "--stage", "ppr"]
    subgraphs = Command("pipeline", "run", *job).finish().report["bundles"]["subgraphs"]
    return [papers_bundle(root), Path(subgraphs)]


def attempt(name: str, part: Callable[..., dict[str, bool]], *arguments: object) -> dict[str, bool]:
    """Time on a GPU may be scarce, so one failure does not lose the other parts."""
    try:
        return part(*arguments)
    except (Exception, SystemExit):
        traceback.print_exc()
        return {f"{name} come to an end": False}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hops", type=Path, help="A bundle whose nodes have one class each.")
    parser.add_argument("--subgraphs", type=Path)
    parser.add_argument("--device", default="cuda")
    arguments = parser.parse_args()
    device, targets = choose_device(arguments.device), {}
    given = [path for path in (arguments.hops, arguments.subgraphs) if path]
    with scratch(needed_gb=0 if given else 16) as root:
        for bundle in map(Bundle, given or synthetic_bundles(root)):
            kind = bundle.manifest.kind
            for model in NETWORKS[kind]:
                targets |= attempt(f"the checks of {model}", check_network, model, bundle, device)
            measure = measure_conv if kind == "hops" else measure_seignn
            targets |= attempt(f"the timings on {kind}", measure, root, bundle, device)
    conclude(targets)


if __name__ == "__main__":
    main()
