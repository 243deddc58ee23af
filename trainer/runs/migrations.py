"""Reading the settings that an earlier release recorded."""

from typing import Any

# By model, the settings that Hopmill 0.1 lacked, with the values that compute what it did.
ADDED_SETTINGS: dict[str, dict[str, Any]] = {"seignn": {"coarse_trust": 1.0}}


def with_added_settings(model: str, recorded: dict[str, Any]) -> dict[str, Any]:
    return ADDED_SETTINGS.get(model, {}) | recorded
