"""Every command and the Python API, on a small and a large folder of synthetic tables.

python -m benchmarks.commands [NODES]...

Each step is a whole process. Its floor is a sum of parts that it cannot do without, such as
importing torch or the bare forward pass, which are timed in the same run.
"""

import json
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness import Command, Finished, scratch

NODES = (4_000, 500_000)
EDGES_PER_NODE, NUMBERS, CLASSES, LABELLED_SHARE = 8, 20, 12, 0.3
EPOCHS, ROUNDS, TRIALS = 3, 20, 3
BATCH_SIZE, HIDDEN = 1024, 128
IMPORTS = {"Python": "sys", "Arrow": "numpy, pyarrow.csv", "torch": "torch"}


class Row(NamedTuple):
    step: str
    floor: str  # In words.
    finished: Finished
    floor_seconds: float


# These run in processes of their own, as a child's peak counts its parent's. One that returns a
# number has timed a floor.


def write_tables(folder: str, nodes: str) -> None:
    """Shops with ids like shop-5f3a09c1d2e4b677, numbers with gaps, a category, and orders."""
    import numpy as np
    import pyarrow as pa
    import pyarrow.csv

    from pipeline.sources.synthetic import SyntheticSource

    count, rng = int(nodes), np.random.default_rng(0)
    shape = f"nodes={count},edges={count * EDGES_PER_NODE},features={NUMBERS + 1},classes={CLASSES}"
    graph = SyntheticSource(f"synthetic:products,{shape},targets={count}").graph
    codes = np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    ids = pa.array([f"shop-{code:016x}" for code in codes.tolist()])

    def named(word: str, numbers: np.ndarray, is_missing: np.ndarray | None = None) -> pa.Array:
        names = pa.array([f"{word} {number}" for number in range(numbers.max() + 1)])
        return names.take(pa.array(numbers, mask=is_missing))

    region, *numbers = graph.features[0].read(0, count).T.round(3)
    labels = graph.labels.read(0, count)[:, 0].astype(int)
    shops = {
        "id": ids,
        "label": named("trade", labels, rng.random(count) > LABELLED_SHARE),
        "region": named("region", (region - region.min()).astype(int)),
    }
    for place, values in enumerate(numbers):
        shops[f"x{place}"] = pa.array(values, mask=rng.random(count) < 0.1 * (place < 2))
    sources, targets = graph.edges.read(0, count * EDGES_PER_NODE).T
    amounts = rng.lognormal(3, 1, len(sources)).round(2)
    orders = {"source": ids.take(sources), "target": ids.take(targets), "amount": amounts}
    Path(folder).mkdir()
    for name, columns in (("nodes", shops), ("edges", orders)):
        pyarrow.csv.write_csv(pa.table(columns), f"{folder}/{name}.csv")


def timed(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def importing(modules: str) -> None:
    for module in modules.split(", "):
        __import__(module)


def parsing(folder: str) -> float:
    import pyarrow.csv

    return sum(timed(lambda f=f: pyarrow.csv.read_csv(f)) for f in Path(folder).glob("*.csv"))


def reading(*folders: str) -> float:
    files = (path for folder in folders for path in Path(folder).rglob("*") if path.is_file())
    buffer = bytearray(1 << 20)

    def read(path: Path) -> None:
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass

    return timed(lambda: [*map(read, files)])


def forward_pass(run: str) -> float:
    """Of every row. Loading and scaling are not counted."""
    import numpy as np
    import torch

    from trainer.runs.checkpoint import Checkpoint, open_run

    opened, bundle, _ = open_run(run, None, Path(run).parent, "cpu")
    model = Checkpoint.all_of(opened)[0].restore(opened, bundle, "foreground")
    batches = model.inputs.loader(bundle)(np.arange(bundle.num_rows), model.scoring_batch_size)
    with torch.no_grad():
        return sum(timed(lambda b=b: model.infer(*b.tensors)) for b in batches)


def writing(output: str) -> float:
    """The same table again, by pyarrow's defaults. CSV has no lists, so it is read back flat."""
    import pyarrow as pa
    import pyarrow.csv
    import pyarrow.parquet

    path = Path(output)
    copy = path.with_stem("copy")
    if path.suffix == ".csv":
        table = pyarrow.csv.read_csv(path)
        narrow = [f.with_type(pa.float32()) if f.type == pa.float64() else f for f in table.schema]
        table, write = table.cast(pa.schema(narrow)), pyarrow.csv.write_csv
    else:
        table, write = pyarrow.parquet.read_table(path), pyarrow.parquet.write_table
    seconds = timed(lambda: write(table, copy))
    copy.unlink()
    return seconds


def own_module(dataset):
    from torch import nn

    length, width = dataset.shape
    layers = nn.Linear(length * width, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, dataset.num_outputs)
    return nn.Sequential(nn.Flatten(), *layers)


def api_fit(bundle: str) -> None:
    from trainer.api import HopDataset, fit

    fit(own_module(HopDataset(bundle)), bundle, epochs=EPOCHS, batch_size=BATCH_SIZE, device="cpu")


def bare_loop(bundle: str) -> float:
    """The steps of `api_fit`, on batches that are already in memory."""
    import torch

    from trainer.api import HopDataset

    module = own_module(train := HopDataset(bundle))
    batches, optimizer = [*train.batches(BATCH_SIZE)], torch.optim.AdamW(module.parameters())

    def steps() -> None:
        for hops, labels in batches * EPOCHS:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(module(hops), labels).backward()
            optimizer.step()

    return timed(steps)


def api_pass(bundle: str, loader: str) -> None:
    from torch.utils.data import DataLoader

    from trainer.api import HopDataset

    rows = HopDataset(bundle, "all")
    is_stock = loader == "DataLoader"
    for _ in (
        DataLoader(rows, BATCH_SIZE, shuffle=True) if is_stock else rows.batches(BATCH_SIZE, 0)
    ):
        pass


def child(function: Callable[..., float | None], *arguments: object) -> Finished:
    command = Command("benchmarks.commands", function.__name__, *arguments, as_json=False)
    return command.finish()


def measure(folder: Path, nodes: int) -> Iterator[Row]:
    tables, root = folder / "shops", folder / "root"
    child(write_tables, tables, nodes)
    start = {name: child(importing, modules).seconds for name, modules in IMPORTS.items()}

    def part(function: Callable[..., float], *arguments: object) -> float:
        return child(function, *arguments).report["seconds"]

    def command(*arguments: object, as_json: bool = False) -> Finished:
        return Command(*arguments, "--root", root, as_json=as_json).finish()

    dataset = "--dataset", tables
    yield Row(
        "`pipeline inspect`", "Arrow", command("pipeline", "inspect", *dataset), start["Arrow"]
    )
    done = command("pipeline", "run", *dataset, "--stage", "neighbor2seq", as_json=True)
    yield Row("`pipeline run`", "Arrow, parsing", done, start["Arrow"] + part(parsing, tables))
    bundle = done.report["bundles"]["hops"]
    yield Row("`pipeline status`", "Arrow", command("pipeline", "status", *dataset), start["Arrow"])
    floor = start["Arrow"] + part(reading, tables, root)
    yield Row("`pipeline verify`", "Arrow, reading", command("pipeline", "verify", *dataset), floor)

    epochs, rounds = f"--set=epochs={EPOCHS}", f"--set=rounds={ROUNDS}"
    done = command("trainer", "fit", "--model=sign", epochs, as_json=True)
    steps = done.report["speed"]["training_seconds"]
    yield Row("`trainer fit --model sign`", "torch, training", done, start["torch"] + steps)
    done = command("trainer", "tune", "--model=sign", epochs, "--trials", TRIALS)
    yield Row(
        "`trainer tune --model sign`", "torch, training", done, start["torch"] + TRIALS * steps
    )
    done = command("trainer", "fit", epochs, rounds, as_json=True)
    result, steps = done.report, done.report["speed"]["training_seconds"]
    yield Row("`trainer fit`", "torch, training", done, start["torch"] + steps)

    forward = part(forward_pass, result["run"])
    floor = start["torch"] + forward * (result["valid_nodes"] + result["test_nodes"]) / nodes
    yield Row("`trainer evaluate`", "torch, forward", command("trainer", "evaluate"), floor)
    for extra in ((), ("--probabilities",), ("--explain",), ("--embeddings",)):
        for output in (folder / "scores.parquet", folder / "scores.csv"):
            done = command("trainer", "predict", "--output", output, *extra)
            step = f"`{' '.join(['trainer predict', *extra])}` to {output.suffix}"
            floor = start["torch"] + forward + part(writing, output)
            yield Row(step, "torch, forward, writing", done, floor)
            output.unlink()
    for name in ("report", "runs"):
        yield Row(f"`trainer {name}`", "Python", command("trainer", name), start["Python"])

    floor = start["torch"] + part(bare_loop, bundle)
    yield Row("`api.fit`", "torch, training", child(api_fit, bundle), floor)
    floor = start["torch"] + part(reading, bundle)
    for loader in ("batches", "DataLoader"):
        done = child(api_pass, bundle, loader)
        yield Row(f"A pass of `HopDataset`, by `{loader}`", "torch, reading", done, floor)


def print_table(by_size: dict[int, list[Row]]) -> None:
    def line(cells: list[str]) -> None:
        print(f"| {' | '.join(cells)} |")

    heads = ["Step", "Its floor"]
    for nodes in by_size:
        heads += [f"{nodes:,} nodes, s", "Times the floor", "Peak, MB"]
    line(heads)
    line(["---"] * len(heads))
    for rows in zip(*by_size.values(), strict=True):
        cells = [rows[0].step, rows[0].floor]
        for _, _, done, floor_seconds in rows:
            ratio, megabytes = done.seconds / floor_seconds, done.peak_bytes / 1e6
            cells += [f"{done.seconds:.1f}", f"{ratio:.1f}", f"{megabytes:,.0f}"]
        line(cells)


def main(sizes: list[int]) -> None:
    by_size = {}
    with scratch(needed_gb=4) as folder:
        # The first fills the compile cache.
        child(write_tables, folder / "first", NODES[0])
        job = "--dataset", folder / "first", "--root", folder / "root", "--stage", "neighbor2seq"
        Command("pipeline", "run", *job).finish()
        for nodes in sizes:
            (folder / str(nodes)).mkdir()
            by_size[nodes] = [*measure(folder / str(nodes), nodes)]
    print_table(by_size)


if __name__ == "__main__":
    if all(map(str.isdigit, sys.argv[1:])):
        main([*map(int, sys.argv[1:] or NODES)])
    else:
        print(json.dumps({"seconds": globals()[sys.argv[1]](*sys.argv[2:])}))
