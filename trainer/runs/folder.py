"""Runs' folders. Each has the run's settings, one checkpoint a seed, and its metrics."""

import json
import math
import os
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

import xxhash
from pydantic import BaseModel, ValidationError

from hopmill import runs
from hopmill.bundle import Bundle
from hopmill.columns import Preparation
from hopmill.errors import InputError
from hopmill.files import write_text
from hopmill.layout import DatasetFolder
from hopmill.progress import say
from trainer.metrics import metric_named
from trainer.runs.migrations import with_added_settings

Record = TypeVar("Record", bound=BaseModel)

OTHER_WORK_ADVICE = "Give another --out or, to go on with that one, its own options and settings."


class RunRecord(runs.BundleReference):
    model: str
    settings: dict[str, Any]
    changed_settings: dict[str, Any]  # Those that differ from the defaults, or the recipe's.
    recipe: str | None
    seeds: list[int]
    dataset: str
    bundle_fingerprint: str
    refit: bool = False

    def identity(self) -> dict[str, Any]:
        """What must agree for a second `fit` to be the same run."""
        what = {"model": self.model, "bundle": self.bundle_fingerprint, "--refit": self.refit}
        return what | self.settings


class Run:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.metrics_path = path / "metrics.json"
        self.details_path = path / "details.json"
        self._record_path = path / runs.RECORD_NAME
        self.typical_rows_path = path / "training-data" / "typical-rows.pt"
        self.preparation_path = path / runs.PREPARATION_NAME

    def checkpoint_path(self, seed: int, before_refit: bool = False) -> Path:
        return self.path / f"seed-{seed}" / ("before-refit.pt" if before_refit else "checkpoint.pt")

    def resume_path(self, seed: int) -> Path:
        return self.path / f"seed-{seed}" / "resume.pt"

    def history_path(self, seed: int) -> Path:
        return self.path / f"seed-{seed}" / "history.json"

    def training_data_path(self, name: str) -> Path:
        return self.path / "training-data" / f"{name}.parquet"

    def history(self, seed: int) -> list[dict[str, float]]:
        return list(self.read(self.history_path(seed)))

    def read(self, path: Path) -> Any:
        """One of its JSON files."""
        try:
            return json.loads(path.read_bytes())
        except (FileNotFoundError, ValueError) as error:
            raise InputError(
                f"{path} is missing or damaged. Delete the seed's folder, if it is in one, and "
                f"repeat the run's `trainer fit` with --out {self.path}."
            ) from error

    def is_scored(self) -> bool:
        """Whether its metrics cover all its seeds. A later `fit` may have added some."""
        scored = self.read(self.metrics_path)["seeds"] if self.metrics_path.exists() else []
        return [entry["seed"] for entry in scored] == self.record().seeds

    def record(self) -> RunRecord:
        return read_record(RunRecord, self._record_path, "run")

    def summary(self) -> dict[str, Any]:
        """Its line of `trainer runs`, which needs neither torch nor the bundle."""
        record, metrics = self.record(), self.read(self.metrics_path) if self.is_scored() else {}
        scores = "valid", "valid_deviation", "test", "test_deviation"
        return {
            "run": str(self.path),
            "dataset": record.dataset,
            "bundle": Path(record.bundle).name,
            "model": record.model,
            "recipe": record.recipe,
            "metric": record.settings["metric"],
            **{k: metrics.get(k) for k in (*scores, "parameters", "valid_nodes", "test_nodes")},
            "training_seconds": metrics["speed"]["training_seconds"] if metrics else None,
            "seeds": len(record.seeds),
            "finished": bool(metrics),
            "refit": record.refit,
            "is_timed": metrics.get("is_timed", False),
            "settings": {key: v for key, v in record.changed_settings.items() if key != "metric"},
        }

    def begin(self, record: RunRecord) -> None:
        """Start the run or take it up again. Never writes over anything else."""
        if not runs.is_run(self.path):
            check_unused(self.path)
        elif not any(self.path.glob("seed-*/*.pt")):  # It holds no work, so it can be replaced.
            self.metrics_path.unlink(missing_ok=True)
        else:
            earlier = self.record()
            changes = changes_between(earlier.identity(), record.identity())
            finished = {seed for seed in earlier.seeds if self.checkpoint_path(seed).exists()}
            if not finished <= set(record.seeds):
                changes.append(f"its seeds were {earlier.seeds}, and are now {record.seeds}")
            if changes:
                raise InputError(
                    f"{self.path} holds another run: {'; '.join(changes)}. {OTHER_WORK_ADVICE}"
                )
        write_text(self._record_path, record.model_dump_json(indent=2))

    def keep_preparation(self, preparation: Preparation) -> None:
        """For `pipeline run --like`, which may come after the bundle has been replaced."""
        write_text(self.preparation_path, preparation.model_dump_json(exclude_none=True))

    def open_bundle(self, named: Path | None) -> Bundle:
        """The bundle at `named`, or else the very one that the run trained on."""
        record = self.record()
        path = named or record.bundle_path(self.path)
        if named is None and not path.is_dir():
            raise InputError(f"This run's bundle is no longer at {path}. Give it with --bundle.")
        bundle = Bundle(path)
        if named is None and not record.is_held_by(bundle.manifest.checksums):
            raise InputError(
                f"{path} has been rebuilt since this run trained on it. Train again or, to apply "
                "the run to it anyway, give it with --bundle."
            )
        bundle.verify()
        return bundle

    def mark_latest(self, root: Path) -> None:
        # A run with --bundle and --out has no need of a root that it can write to.
        with suppress(OSError):
            write_text(root / runs.LATEST_RUN_NAME, place := reference(self.path, root, root))
            if self.path.resolve() not in map(Path.resolve, root.glob(runs.RUNS_PATTERN)):
                name = xxhash.xxh64_hexdigest(os.fsencode(place))
                write_text(root / runs.ELSEWHERE_NAME / name, place)


def read_record(kind: type[Record], path: Path, of: str) -> Record:
    try:
        return kind.model_validate_json(path.read_bytes())
    except ValidationError as error:
        raise InputError(f"{path} is not the record of a {of}.") from error


def changes_between(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    """How two identities, of runs or of searches, differ."""
    if old["model"] != new["model"]:
        return [f"its model is {old['model']}"]
    if old["bundle"] != new["bundle"]:
        return ["it is of another bundle, or of this one before it was rebuilt"]
    old = with_added_settings(old["model"], old)
    return [
        f"{key} was {old.get(key)}, and is now {now}"
        for key, now in new.items()
        if old.get(key) != now
    ]


def check_unused(out: Path) -> None:
    if any(not entry.name.startswith(".") for entry in out.iterdir()):
        raise InputError(f"{out} holds other files. Give --out a new or empty folder.")


def reference(target: Path, start: Path, root: Path) -> str:
    """A path to `target` from `start` that stays true when the root is moved."""
    target, start, root = target.resolve(), start.resolve(), root.resolve()
    move_together = target.is_relative_to(root) and start.is_relative_to(root)
    return os.path.relpath(target, start) if move_together else str(target)


def new_run(folder: DatasetFolder, model: str) -> Run:
    name = f"{datetime.now():%Y%m%d-%H%M%S}-{model}"
    for attempt in count(1):
        path = folder.runs / (name if attempt == 1 else f"{name}-{attempt}")
        with suppress(FileExistsError):
            path.mkdir(parents=True)
            break
    return Run(path)


def find_finished_run(root: Path, name: str | None) -> Run:
    run = Run(runs.find_run_path(root, name))
    if not all(run.checkpoint_path(seed).is_file() for seed in run.record().seeds):
        raise InputError(
            f"{run.path} has not finished. Repeat its `trainer fit` with --out {run.path}, or "
            "name one of `trainer runs`."
        )
    return run


def compare_runs(root: Path, names: Sequence[str], dataset: str | None) -> list[dict[str, Any]]:
    """Their summaries, by dataset and metric, and then from the best on validation down."""
    rows = [Run(runs.find_run_path(root, name)).summary() for name in names]
    if not names:
        for path in runs.known_runs(root):
            try:
                rows.append(Run(path).summary())
            except InputError as error:  # One bad folder should not hide the others.
                say(f"Left out: {error}")

    def place(row: dict[str, Any]) -> tuple[Any, ...]:
        merit = metric_named(row["metric"]).merit
        rank = math.inf if row["valid"] is None else -merit(row["valid"])
        return row["dataset"], row["metric"], rank, row["run"]

    return sorted((row for row in rows if dataset in (None, row["dataset"])), key=place)
