"""stages.yaml, with a dataset's overrides, its own settings, --like, --config and --set over it."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import ByteSize, Field

from hopmill.columns import ENCODE, MISSING_FEATURES
from hopmill.errors import InputError
from hopmill.history import AS_OF, SCORE_NOW, TIMED_ROWS
from hopmill.settings import (
    Settings,
    SettingsT,
    check_known,
    flatten,
    parse_assignments,
    read_yaml,
    validate,
)
from hopmill.wording import as_typed

# A wheel holds the file inside the package, and a checkout at its top.
_PACKED = Path(__file__).with_name("stages.yaml")
STAGES_FILE = _PACKED if _PACKED.exists() else _PACKED.parent.with_name("stages.yaml")

TIMED_DEFAULTS = "timed-rows"  # Their entry in stages.yaml.
# These undo what stages.yaml derives for a user's own tables.
AS_GIVEN: Mapping[str, Any] = {
    ENCODE: False,
    MISSING_FEATURES: "error",
    "ingest.edge_counts": False,
    "neighbor2seq.operator": "walk",
    "neighbor2seq.label_hops": 0,
}


class StoreSettings(Settings):
    chunk_bytes: ByteSize = Field(
        ge=256,
        le=1 << 30,
        description="The minimum size of the pieces that work is cut into. Changing it rebuilds "
        "everything.",
    )
    keep_bytes: ByteSize = Field(
        description="Features up to this size are copied into the store, and reusable temporary "
        "data up to this size is kept."
    )
    lost_seconds: float = Field(
        ge=0,
        description="The most seconds of work that may be lost if the process is killed. With 0, "
        "every step is saved.",
    )
    check_disk: bool = Field(
        description="Whether to refuse a pipeline run that needs more disk space than is free."
    )
    check_files: bool = Field(
        description="Whether to refuse to ingest again when some of the raw files have disappeared."
    )


class ModeSettings(Settings):
    inductive: bool = Field(
        description="Whether training sees only the training nodes and the edges between them."
    )


class _RowSettings(Settings):
    timed_rows: bool


@dataclass(frozen=True)
class Config:
    needs: Mapping[str, Sequence[str]]
    values: Mapping[str, Any]  # By full name, such as "csr.direction".
    given: Collection[str]  # Those that --like, --config or --set changed.

    @cached_property
    def inductive(self) -> bool:
        return validate(ModeSettings, {"inductive": self.values["inductive"]}).inductive

    @cached_property
    def has_timed_rows(self) -> bool:
        given = {"timed_rows": self.values[TIMED_ROWS]}
        return validate(_RowSettings, given, "ingest.").timed_rows

    @cached_property
    def store(self) -> StoreSettings:
        return self.section("store", StoreSettings)

    def section(self, name: str, model: type[SettingsT]) -> SettingsT:
        prefix = f"{name}."
        values = {
            key.removeprefix(prefix): value
            for key, value in self.values.items()
            if key.startswith(prefix)
        }
        return validate(model, values, prefix)


def load_config(
    dataset: str,
    file: Path | None,
    assignments: Iterable[str],
    with_data: Mapping[str, Any] | None = None,
    *,
    store_defaults: Mapping[str, Any] | None = None,
    like: Mapping[str, Any] | None = None,
) -> Config:
    """`store_defaults` replace those of stages.yaml, and `like` has the settings of --like."""
    declared = read_yaml(STAGES_FILE)
    needs = {name: stage["needs"] for name, stage in declared["stages"].items()}
    values = _layer(declared, dataset, needs) | dict(store_defaults or {})
    documents = [with_data or {}, read_yaml(file) if file else {}]
    layers = [_layer(document, dataset, needs, values) for document in documents]
    defaults = dict(values)
    # A bundle also lists what the stages derived from the settings, which cannot be set.
    # And each export is scored as of its own time.
    carried = values.keys() - {AS_OF, SCORE_NOW}
    of_run = {key: value for key, value in (like or {}).items() if key in carried}
    chosen: dict[str, Any] = {}
    for layer in (layers[0], of_run, layers[1], parse_assignments(assignments)):
        for key in layer:
            check_known(key, values, "setting")
        chosen |= layer
    if Config(needs, defaults | chosen, []).has_timed_rows:
        defaults |= flatten(declared["datasets"][TIMED_DEFAULTS])
    values, usual = defaults | chosen, defaults | layers[0]
    return Config(needs, values, [k for k in values if as_typed(values[k]) != as_typed(usual[k])])


def _layer(
    document: Mapping[str, Any],
    dataset: str,
    needs: Mapping[str, Sequence[str]],
    known: Collection[str] | None = None,
) -> dict[str, Any]:
    """A file's settings by full name. `stages: {csr: {settings: ...}}` may be just `csr: ...`."""
    general: dict[str, Any] = {}
    particular = {}
    for key, value in flatten(document).items():
        match key.split("."):
            case ["stages", stage, "needs"]:
                if value != needs.get(stage):
                    raise InputError(f"{key} cannot be changed: it says what the stage reads.")
            case ["stages", _, "settings"] if value is None:
                pass
            case ["stages", stage, "settings", name] | ["stages", stage, name]:
                general[f"{stage}.{name}"] = value
            case ["datasets", _, *_] as words:
                # A dataset's name may have dots in it, so the setting's is taken from the end.
                split_at = -1 if words[-1] == "inductive" else -2
                name = ".".join(words[split_at:])
                check_known(name, general if known is None else known, "setting")
                if ".".join(words[1:split_at]) == dataset:
                    particular[name] = value
            case _:
                general[key] = value
    return general | particular
