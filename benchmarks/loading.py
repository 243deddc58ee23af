"""Shuffled batches from a bundle of papers100M's size: Hopmill's loader against a stock DataLoader.

python -m benchmarks.loading [--scarce]

--scarce also times both ways of shuffling while ballast leaves the files less memory than they
need. That takes nearly all of the machine's memory.
"""

import argparse
import time
from collections.abc import Iterable
from pathlib import Path
from statistics import median

import numpy as np
import psutil
import torch
from torch.utils.data import DataLoader

from benchmarks.harness import conclude, papers_bundle, scratch
from benchmarks.plain_conv import StockRows
from hopmill.bundle import Bundle, Split
from hopmill.limits import core_limit
from trainer.api import HopDataset
from trainer.data.hop_files import HopFiles
from trainer.data.hop_inputs import HopLoader, HopSettings

BATCH_SIZE, HOPS, ROUNDS = 12_288, range(5), 3
SCARCE_BYTES, SCARCE_SECONDS = 2 * 10**9, 30
CPU = torch.device("cpu")


def ours(bundle: Bundle, **options: str):
    return HopLoader(HopFiles(bundle, HOPS, 0, CPU), lambda *stored: stored, HopSettings(**options))


def rows_per_second(batches: Iterable, most_seconds: float = float("inf")) -> float:
    started, rows = time.perf_counter(), 0
    for *_, labels in batches:
        rows += len(labels)
        if time.perf_counter() - started > most_seconds:
            break
    return rows / (time.perf_counter() - started)


def with_scarce_memory(path: Path, rows: np.ndarray) -> None:
    ballast = np.ones(psutil.virtual_memory().available - SCARCE_BYTES, np.uint8)
    for shuffle in ("rows", "blocks"):
        batches = ours(Bundle(path), shuffle=shuffle)(rows, BATCH_SIZE, np.random.default_rng(0))
        rate = rows_per_second(batches, SCARCE_SECONDS)
        print(f"With {SCARCE_BYTES / 1e9:g} GB of memory, shuffle={shuffle}: {rate:,.0f} rows/s")
    del ballast


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scarce", action="store_true")
    is_scarce = parser.parse_args().scarce
    with scratch(needed_gb=10) as root:
        bundle = Bundle(path := papers_bundle(root, hops=HOPS[-1]))
        bundle.verify()  # Which also fills the cache.
        rows, rng = bundle.labelled_rows(Split.TRAIN), np.random.default_rng(0)
        stock, threaded = StockRows(path, HOPS, rows), ours(bundle)
        alone, scaled = ours(bundle, loading="foreground"), HopDataset(path)
        batch = next(threaded(rows, BATCH_SIZE, rng))
        expected = [stock[index][0] for index in rows.searchsorted(batch.rows)]
        np.testing.assert_array_equal(batch.tensors[0], expected)

        epochs = {
            "Hopmill": lambda: threaded(rows, BATCH_SIZE, rng),
            "Hopmill, on one thread": lambda: alone(rows, BATCH_SIZE, rng),
            "Hopmill, with the inputs scaled": lambda: scaled.batches(BATCH_SIZE, seed=0),
            "DataLoader": lambda: DataLoader(stock, BATCH_SIZE, shuffle=True),
            "DataLoader, a worker a core": lambda: DataLoader(
                stock, BATCH_SIZE, True, num_workers=core_limit()
            ),
        }
        rounds = [
            {name: rows_per_second(epoch()) for name, epoch in epochs.items()}
            for _ in range(ROUNDS)
        ]
        rates = {name: median(each[name] for each in rounds) for name in epochs}
        for name, rate in rates.items():
            print(f"{name}: {rate:,.0f} rows/s, {len(rows) / rate:.2f} s an epoch", flush=True)
        if is_scarce:
            with_scarce_memory(path, rows)
    ratio = rates["Hopmill"] / max(rate for name, rate in rates.items() if "DataLoader" in name)
    conclude({f"{ratio:.1f} times as fast as the faster DataLoader, of at least 10": ratio >= 10})


if __name__ == "__main__":
    main()
