"""Settings in the script outrank the environment's, so those that would switch a logging service on are replaced."""

import os
from typing import Any

from ...common.after_import import patch_after_import


def keep_off() -> None:
    def disabled_run(init: Any, *args: Any, **kwargs: Any) -> Any:
        return init(*args, **kwargs | {"mode": "disabled"})

    def own_store(set_uri: Any, *args: Any, **kwargs: Any) -> Any:
        return set_uri(store)

    store = os.environ.get("MLFLOW_TRACKING_URI")
    patch_after_import("wandb", "init", disabled_run)
    patch_after_import("wandb", "login", lambda *args, **kwargs: True)
    patch_after_import("swanlab", "init", disabled_run)
    patch_after_import("mlflow", "set_tracking_uri", own_store)
