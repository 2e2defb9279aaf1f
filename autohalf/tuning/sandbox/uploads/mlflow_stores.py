"""Gives MLflow a throwaway store in place of a server's, from which existing runs and models are still read."""

import functools
import importlib
import os
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

from ....common.after_import import patch_after_import
from . import policy

_IN_FILES = ("", "file", "sqlite")  # the protection of files covers these
_OVER_HTTP = ("http", "databricks", "azureml")  # opening a database could create its tables


def divert() -> None:
    for package, registry, kind in (
        ("_tracking_service", "TrackingStoreRegistry", "tracking"),
        ("_model_registry", "ModelRegistryStoreRegistry", "model_registry"),
    ):
        choose = functools.partial(_store_for, kind)
        patch_after_import(f"mlflow.tracking.{package}.registry", f"{registry}._get_store_with_resolved_uri", choose)


def _store_for(kind: str, open_store: Any, registry: Any, uri: str, *args: Any, **kwargs: Any) -> Any:
    is_databricks = uri.startswith("databricks")
    host = os.environ.get("DATABRICKS_HOST", "databricks.com") if is_databricks else uri
    if (urlsplit(uri).scheme in _IN_FILES and not is_databricks) or policy.is_allowed(host):
        return open_store(registry, uri, *args, **kwargs)
    policy.note_switched_off("MLflow's server", host)
    real = functools.partial(open_store, registry, uri, *args, **kwargs) if uri.startswith(_OVER_HTTP) else None
    return _Store(_throwaway(kind), real)


@functools.cache
def _throwaway(kind: str) -> Any:
    os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"  # a database would take seconds to create, in every trial
    store = importlib.import_module(f"mlflow.store.{kind}.file_store").FileStore
    return store(os.path.join(policy.scratch_folder("mlflow"), kind))


class _Store:
    """What the throwaway store does not know is read from the real one, and changes to it are dropped."""

    def __init__(self, throwaway: Any, real: Callable[[], Any] | None) -> None:
        self._throwaway, self._real = throwaway, real

    def __getattr__(self, name: str) -> Any:
        found = getattr(object.__getattribute__(self, "_throwaway"), name)
        return functools.partial(self._call, name) if callable(found) else found

    def _call(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return getattr(self._throwaway, method)(*args, **kwargs)
        except Exception as error:
            if getattr(error, "error_code", None) != "RESOURCE_DOES_NOT_EXIST":
                raise
            if method == "create_run":  # in one of the server's experiments
                return self._throwaway.create_run(*args, **kwargs | {"experiment_id": "0"})
            if not method.startswith(("get_", "search_")):
                return None
            if self._real is None:
                raise
        return getattr(self._real(), method)(*args, **kwargs)
