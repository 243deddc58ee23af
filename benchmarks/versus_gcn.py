"""Hopmill's models against PyG's GCN, with equal tuning, and the Neighbor2Seq paper's ablations.

python -m benchmarks.versus_gcn FOLDER [--trials N] [--keep DIR]

FOLDER holds cora, citeseer, photo, tolokers and humloc, each in OGB's CSV layout. Each model is
tuned on validation for the same number of trials, and its best settings train 5 seeds. It takes
hours; with --keep, repeating the command resumes it.
"""

import argparse
import json
import subprocess
import sys
from contextlib import nullcontext
from itertools import product
from pathlib import Path
from statistics import fmean, pstdev
from typing import Any

from benchmarks.harness import Command, conclude, one_thread_each, scratch

AIMS = {"cora": 83.3, "citeseer": 71.8, "photo": 96.3, "tolokers": 84.5, "humloc": 50.0}
MODELS = ("conv", "attn", "sign", "gamlp", "sgc", "mlp")
SELF_TRAINED = "self-trained-gamlp"
PARTLY_SPLIT = ("cora", "citeseer")  # In the others, no node is left to self-train on.
BUNDLE = {"operator": "symmetric", "hops": 8, "label_hops": 3}
SEEDS = 5
# Of `attn` with its tuned settings. Labels are left out where they would hide the hops' effect.
ABLATIONS = {
    "no positions": {"positional": "false"},
    **{f"{hops} hops": {"hops": hops, "label_hops": 0} for hops in (0, 1, 2, 4, 8)},
}

Seeds = list[dict[str, Any]]
Table = dict[str, dict[str, Seeds]]  # By model, and then by graph.


def assignments(settings: dict[str, Any], prefix: str = "") -> list[str]:
    return [f"--set={prefix}{key}={value}" for key, value in settings.items()]


def gcn(root: Path, graph: Path, trials: int) -> Seeds:
    state = root / f"gcn-{graph.name}.json"
    options = [graph, state, f"--trials={trials}", f"--seeds={SEEDS}"]
    subprocess.run([sys.executable, "-m", "benchmarks.gcn", *options], check=True)
    return json.loads(state.read_text())["seeds"]


def prepare(root: Path, graph: Path, *options: str) -> None:
    job = ["--dataset", graph, "--root", root, "--stage", "neighbor2seq", *options]
    Command("pipeline", "run", *job, *assignments(BUNDLE, "neighbor2seq.")).finish()


def ours(root: Path, graph: str, model: str, trials: int, changes: dict[str, Any]) -> Seeds:
    where, chosen = ["--dataset", graph, "--root", root], ["--model", model]
    if model == SELF_TRAINED:
        where, chosen = [*where, "--variant=all"], ["--model=gamlp", "--set=self_training=1"]
    tuned = Command("trainer", "tune", *where, *chosen, "--trials", trials).finish().report
    name = "-".join(
        [model, f"trial{tuned['best_trial']}", *(f"{k}{v}" for k, v in changes.items())]
    )
    options = ["--config", tuned["config"], *assignments(changes), "--seeds", SEEDS]
    fit = Command("trainer", "fit", *where, *options, "--out", root / graph / "runs" / name)
    return fit.finish().report["seeds"]


def measure(root: Path, folder: Path, trials: int) -> Table:
    for graph in AIMS:
        prepare(root, folder / graph)
    for graph in PARTLY_SPLIT:
        prepare(root, folder / graph, "--variant=all", "--set=neighbor2seq.rows=all")

    def ablate(graph: str) -> dict[str, Seeds]:
        return {f"attn, {n}": ours(root, graph, "attn", trials, c) for n, c in ABLATIONS.items()}

    found: Table = {}
    with one_thread_each() as pool:
        pairs = [*product(MODELS, AIMS), *product([SELF_TRAINED], PARTLY_SPLIT)]
        tuned = {("GCN", g): pool.submit(gcn, root, folder / g, trials) for g in AIMS}
        tuned |= {(m, g): pool.submit(ours, root, g, m, trials, {}) for m, g in pairs}
        for (name, graph), future in tuned.items():
            found.setdefault(name, {})[graph] = future.result()
        for graph, rows in zip(AIMS, pool.map(ablate, AIMS), strict=True):
            for name, seeds in rows.items():
                found.setdefault(name, {})[graph] = seeds
    return found


def mean(seeds: Seeds, split: str) -> float:
    return 100 * fmean(seed[split] for seed in seeds)


def cell(seeds: Seeds, is_chosen: bool) -> str:
    deviation = 100 * pstdev(seed["test"] for seed in seeds)
    text = f"{mean(seeds, 'test'):.1f} ± {deviation:.1f} ({mean(seeds, 'valid'):.1f})"
    return f"**{text}**" if is_chosen else text


def report(found: Table) -> None:
    models = (*MODELS, SELF_TRAINED)
    chosen = {
        graph: max((mean(found[m][graph], "valid"), m) for m in models if graph in found[m])[1]
        for graph in AIMS
    }
    print("| Test (validation) |", " | ".join(AIMS), "|")
    for name, row in found.items():
        cells = (cell(row[g], chosen[g] == name) if g in row else "" for g in AIMS)
        print(f"| {name} |", " | ".join(cells), "|")

    test = {name: {g: mean(seeds, "test") for g, seeds in r.items()} for name, r in found.items()}
    for model in models:
        print(
            f"{model} alone beats it on", [g for g, s in test[model].items() if s > test["GCN"][g]]
        )
    print("The GCN's kept epochs:", {g: [s["best_epoch"] for s in found["GCN"][g]] for g in AIMS})
    best = {graph: test[model][graph] for graph, model in chosen.items()}
    wins = [graph for graph in AIMS if best[graph] > test["GCN"][graph]]
    conclude(
        {f"the chosen model beats the GCN on at least 4 graphs: {wins}": len(wins) >= 4}
        | {f"{g}, {chosen[g]}: {best[g]:.2f}, aim {aim}": best[g] >= aim for g, aim in AIMS.items()}
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--trials", type=int, default=16)
    parser.add_argument("--keep", type=Path, help="A folder for the work, which is then kept.")
    options = parser.parse_args()
    with nullcontext(options.keep) if options.keep else scratch(2) as root:
        report(measure(root, options.folder, options.trials))


if __name__ == "__main__":
    main()
