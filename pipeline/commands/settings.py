"""`pipeline settings`."""

from hopmill.settings_listing import listing
from pipeline.config import ModeSettings, StoreSettings, load_config
from pipeline.stages.registry import Registry


def settings() -> list[dict[str, object]]:
    config = load_config("", None, [])
    stages = {f"{name}.": stage.settings_type for name, stage in Registry(config).types.items()}
    return listing({"": ModeSettings, **stages, "store.": StoreSettings}, config.values)
