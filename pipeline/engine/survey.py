"""Which stages are done, partial, stale or missing, and why. Changes nothing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from hopmill.wording import as_typed
from pipeline.engine.builds import Build, Identity
from pipeline.engine.stage import Builds, Stage
from pipeline.engine.store import Store


@dataclass(frozen=True)
class StageStatus:
    state: Literal["done", "partial", "stale", "missing"]
    reasons: Sequence[str] = ()  # How it differs from the build that it would replace.
    units_done: int = 0
    units_total: int | None = None  # Unknown until the stage has started.
    build: Build | None = None
    is_waiting: bool = False  # It stays as it is, if the stages before it give the same result.


def survey(stages: Sequence[Stage[Any]], store: Store) -> dict[str, StageStatus]:
    statuses: dict[str, StageStatus] = {}
    builds: dict[str, Build] = {}
    for stage in stages:
        status = statuses[stage.build_name] = _status(stage, store, builds, statuses)
        if status.build is not None and status.build.record.outcome is not None:
            builds[stage.build_name] = status.build
    return statuses


def _status(
    stage: Stage[Any], store: Store, builds: Builds, earlier: Mapping[str, StageStatus]
) -> StageStatus:
    # Without any build to compare with, there is no need to hash what the stage would read.
    if not store.has_any(stage.build_name):
        return StageStatus("missing")
    previous = store.previous(stage.build_name)
    if waiting := [name for name in stage.parents if name not in builds]:
        if previous is None:
            return StageStatus("missing")
        reasons = _setting_changes(previous.record.identity.settings, stage.identity_settings())
        states = [f"{name} is {earlier[name].state}" for name in waiting]
        return StageStatus("stale", [*reasons, *states], is_waiting=not reasons)

    identity = stage.identity(builds)
    reasons = [] if previous is None else _changes(previous.record.identity, identity)
    build = store.find(identity)
    if build is None:
        return StageStatus("stale" if reasons else "missing", reasons)
    total = build.record.units_total
    if not build.record.finished:
        done = len(build.receipts)
        return StageStatus("partial", reasons, done, max(total, done), build)
    if problem := stage.work_left(build):
        return StageStatus("stale", reasons or [problem], 0, total, build)
    return StageStatus("done", (), total, total, build)


def _changes(old: Identity, new: Identity) -> list[str]:
    changes = _setting_changes(old.settings, new.settings)
    names = sorted(old.inputs.keys() | new.inputs.keys())
    changes += [f"{name} changed" for name in names if old.inputs.get(name) != new.inputs.get(name)]
    if old.format_version != new.format_version:
        changes.append(f"its format was version {old.format_version}, now {new.format_version}")
    return changes


def _setting_changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    return [
        f"{key} was {as_typed(old.get(key, 'not set'))}, now {as_typed(new.get(key, 'not set'))}"
        for key in {**new, **old}
        if old.get(key) != new.get(key)
    ]
