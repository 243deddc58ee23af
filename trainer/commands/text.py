"""The commands' results as text, for when --json is not given."""

from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hopmill.sizes import format_duration
from hopmill.text_tables import table
from hopmill.wording import assigned, row_noun
from trainer.metrics import metric_named

if TYPE_CHECKING:
    from trainer.experiments.recipes import Recipe

RUN_COLUMNS = ("run", "model", "bundle", "valid", "test", "seeds", "weights", "time", "settings")
# Shown after the chosen metric, where the task has them.
OTHER_METRICS = ("average_precision", "precision", "recall", "r2", "mae", "rmse")


def of_scores(result: dict[str, Any]) -> str:
    lines, show = [], metric_named(result["metric"]).show
    noun = "value" if metric_named(result["metric"]).is_of_numbers else "class"
    rows = row_noun(result["is_timed"])
    for split in ("valid", "test"):
        line = f"{split} {result['metric']}: "
        if split == "test" and result["refit"] and not result["test_nodes"]:
            lines.append(f"{line}none, as the model was refitted on all the labels")
            continue
        if result[split] is None:
            line += f"none, as the scored {rows} have no labels or only one {noun}"
        else:
            line += show(result[split])
            if len(result["seeds"]) > 1:
                deviation = show(result[f"{split}_deviation"])
                line += f" +/- {deviation} over {len(result['seeds'])} seeds"
            line += f" on {result[f'{split}_nodes']:,} labelled {rows}"
            others = [
                f"{name.replace('_', ' ')} {metric_named(name).show(result[f'{split}_{name}'])}"
                for name in OTHER_METRICS
                if f"{split}_{name}" in result
            ]
            if others:
                line += f" ({', '.join(others)})"
        if left_out := result[f"{split}_nodes_left_out"]:
            line += f"; {left_out:,} more are left out, as the run has seen their labels"
        lines.append(line)
        if interval := result.get(f"{split}_interval"):
            caution = "; too high, as the model was chosen on these" if split == "valid" else ""
            lines.append(f"  95% interval: {show(interval[0])} to {show(interval[1])}{caution}")
        if f"{split}_interval" in result and "baselines" in result:
            no_graph, constant = (show(each[split]) for each in result["baselines"].values())
            lines.append(f"  baselines: {no_graph} with no graph, {constant} with a constant")
    for group in result.get("by_degree", ()):
        score = f"none, as it has one {noun}" if group["test"] is None else show(group["test"])
        lines.append(
            f"  degree {group['min_degree']:,} to {group['max_degree']:,}, "
            f"{group['nodes']:,} {rows}: {score}"
        )
    if members := [each for each in result.get("members", ()) if each["share"] >= 0.005]:
        members.sort(key=lambda each: -each["share"])
        lines.append(f"blend: {', '.join('{name} {share:.0%}'.format(**m) for m in members)}")
    if "positive_class" in result:
        lines.append(f"positive class: {result['positive_class']}")
    if "threshold" in result:
        lines.append(f"threshold: a probability above {result['threshold']:.3g}")
    return "\n".join([*lines, f"run: {result['run']}"])


def of_search(result: dict[str, Any]) -> str:
    first, show = result["default_valid"], metric_named(result["metric"]).show
    has_gained = first is not None and result["best_trial"] > 1
    return (
        f"valid {result['metric']}: {show(result['valid'])} on {result['valid_nodes']:,} "
        f"labelled {row_noun(result['is_timed'])}, "
        f"in trial {result['best_trial']} of {result['trials']}"
        + (f"; {show(first)} in the first" if has_gained else "")
        + "\n"
        f"settings: {result['config']}\n"
        f"To train with them and score the test split:\n  {result['command']}"
    )


def of_recipe(recipe: "Recipe") -> str:
    rows = [
        ["", "default for", ", ".join(recipe.datasets)],
        ["", "expects", " ".join(assigned(recipe.expects))],
    ]
    rows += [["", model, " ".join(assigned(recipe.settings_of(model)))] for model in recipe.models]
    return f"{recipe.name}\n{table(rows, '<<<')}"


def of_runs(rows: Sequence[dict[str, Any]], root: Path) -> str:
    groups = groupby(rows, lambda row: f"{row['dataset']}, by {row['metric']}")
    tables = [
        f"{title}\n{table([RUN_COLUMNS, *map(_run_cells, group)], '<<<<<>>><')}"
        for title, group in groups
    ]
    return "\n\n".join(tables) or f"No run is under {root}. Start with `trainer fit`."


def _run_cells(row: dict[str, Any]) -> list[str]:
    show = metric_named(row["metric"]).show

    def score(split: str) -> str:
        if row[split] is None:
            return "unfinished" if not row["finished"] else "refitted" if row["refit"] else "none"
        deviation = f" ± {show(row[f'{split}_deviation'])}" if row["seeds"] > 1 else ""
        scored = f"{row[f'{split}_nodes']:,} {row_noun(row['is_timed'])}"
        return f"{show(row[split])}{deviation} on {scored}"

    return [
        Path(row["run"]).name,
        row["model"],
        row["bundle"],
        score("valid"),
        score("test"),
        str(row["seeds"]),
        f"{row['parameters']:,}" if row["finished"] else "",
        format_duration(row["training_seconds"]) if row["finished"] else "",
        " ".join(assigned(({"recipe": row["recipe"]} if row["recipe"] else {}) | row["settings"])),
    ]
