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
from pathlib import Path
from statistics import fmean, pstdev
from typing import Any

from benchmarks.harness import Command, conclude, one_thread_each, scratch

AIMS = {"cora": 83.3, "citeseer": 71.8, "photo": 96.3, "tolokers": 84.5, "humloc": 50.0}
MODELS = ("conv", "attn", "sign", "gamlp", "sgc", "mlp")
BUNDLE = {"operator": "symmetric", "hops": 8, "label_hops": 3}
SEEDS = 5
# Of `attn` with its tuned settings. Labels are left out where they would hide the hops' effect.
ABLATIONS = {
    "no positions": {"positional": "false"},
    **{f"{hops} hops": {"hops": hops, "label_hops": 0} for hops in (0, 1, 2, 4, 8)},
}

Seeds = list[dict[str, Any]]


def assignments(settings: dict[str, Any], prefix: str = "") -> list[str]:
    return [f"--set={prefix}{key}={value}" for key, value in settings.items()]


def gcn(root: Path, graph: Path, trials: int) -> Seeds:
    state = root / f"gcn-{graph.name}.json"
    options = [graph, state, f"--trials={trials}", f"--seeds={SEEDS}"]
    subprocess.run([sys.executable, "-m", "benchmarks.gcn", *options], check=True)
    return json.loads(state.read_text())["seeds"]


def ours(root: Path, graph: str, model: str, trials: int, changes: dict[str, Any]) -> Seeds:
    where = ["--dataset", graph, "--root", root]
    tuned = Command("trainer", "tune", *where, "--model", model, "--trials", trials).finish().report
    name = "-".join(
        [model, f"trial{tuned['best_trial']}", *(f"{k}{v}" for k, v in changes.items())]
    )
    options = ["--config", tuned["config"], *assignments(changes), "--seeds", SEEDS]
    fit = Command("trainer", "fit", *where, *options, "--out", root / graph / "runs" / name)
    return fit.finish().report["seeds"]


def mean(seeds: Seeds, split: str) -> float:
    return 100 * fmean(seed[split] for seed in seeds)


def cell(seeds: Seeds) -> str:
    deviation = 100 * pstdev(seed["test"] for seed in seeds)
    return f"{mean(seeds, 'test'):.1f} ± {deviation:.1f} ({mean(seeds, 'valid'):.1f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--trials", type=int, default=16)
    parser.add_argument("--keep", type=Path, help="A folder for the work, which is then kept.")
    options = parser.parse_args()
    folder, trials, found = options.folder, options.trials, {}
    with (
        nullcontext(options.keep) if options.keep else scratch(2) as root,
        one_thread_each() as pool,
    ):
        for graph in AIMS:
            job = ["--dataset", folder / graph, "--root", root, "--stage", "neighbor2seq"]
            Command("pipeline", "run", *job, *assignments(BUNDLE, "neighbor2seq.")).finish()

        def ablate(graph: str) -> dict[str, Seeds]:
            return {
                f"attn, {n}": ours(root, graph, "attn", trials, c) for n, c in ABLATIONS.items()
            }

        tuned = {("GCN", g): pool.submit(gcn, root, folder / g, trials) for g in AIMS}
        tuned |= {(m, g): pool.submit(ours, root, g, m, trials, {}) for m in MODELS for g in AIMS}
        for (name, graph), future in tuned.items():
            found.setdefault(name, {})[graph] = future.result()
        for graph, rows in zip(AIMS, pool.map(ablate, AIMS), strict=True):
            for name, seeds in rows.items():
                found.setdefault(name, {})[graph] = seeds

    chosen = {g: max(MODELS, key=lambda model: mean(found[model][g], "valid")) for g in AIMS}
    print("| Test (validation) |", " | ".join(AIMS), "|")
    for name, by_graph in found.items():
        cells = (f"**{cell(s)}**" if chosen[g] == name else cell(s) for g, s in by_graph.items())
        print(f"| {name} |", " | ".join(cells), "|")
    test = {graph: mean(found[model][graph], "test") for graph, model in chosen.items()}
    bar = {graph: mean(found["GCN"][graph], "test") for graph in AIMS}
    wins = [graph for graph in AIMS if test[graph] > bar[graph]]
    for model in MODELS:
        print(
            f"{model} alone beats it on",
            [g for g in AIMS if mean(found[model][g], "test") > bar[g]],
        )
    print("The GCN's kept epochs:", {g: [s["best_epoch"] for s in found["GCN"][g]] for g in AIMS})
    conclude(
        {
            f"the chosen model beats the GCN on {len(wins)} graphs, of at least 4: {wins}": len(
                wins
            )
            >= 4
        }
        | {f"{g}, {chosen[g]}: {test[g]:.2f}, aim {aim}": test[g] >= aim for g, aim in AIMS.items()}
    )


if __name__ == "__main__":
    main()
