"""Switches experiment loggers off. A script's arguments outrank the environment, so they are replaced too."""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from ....common.after_import import patch_after_import
from . import mlflow_stores, policy


class _Logger(NamedTuple):
    name: str
    default_host: str
    host_variable: str
    variables: dict[str, str]  # that switch it off
    arguments: dict[str, dict[str, Any]] = {}  # that its functions are given, by "module:function"

    @property
    def host(self) -> str:
        return os.environ.get(self.host_variable) or self.default_host


_WANDB = _Logger("W&B", "api.wandb.ai", "WANDB_BASE_URL", {"WANDB_MODE": "disabled"})
_LOGGERS = (
    _WANDB,
    _Logger(
        "Comet", "www.comet.com", "COMET_URL_OVERRIDE", {"COMET_START_ONLINE": "0", "COMET_MODE": "offline"},
        {
            "comet_ml:Experiment.__init__": {"disabled": True},
            "comet_ml:start": {"online": False},
        },
    ),
    _Logger(
        "Neptune", "app.neptune.ai", "", {"NEPTUNE_MODE": "debug"},
        {f"neptune:{kind}.__init__": {"mode": "debug"} for kind in ("Run", "Project", "Model", "ModelVersion")}
        | {"neptune_scale:Run.__init__": {"mode": "disabled"}},
    ),
    _Logger(
        "ClearML", "api.clear.ml", "CLEARML_API_HOST", {"CLEARML_OFFLINE_MODE": "1"},
        {"clearml:Task.set_offline": {"offline_mode": True}, "clearml:Task.init": {}},
    ),
    _Logger(
        "SwanLab", "api.swanlab.cn", "SWANLAB_API_HOST", {"SWANLAB_MODE": "disabled"},
        {"swanlab:init": {"mode": "disabled"}},
    ),
    _Logger(
        "Trackio", "hf.space", "TRACKIO_SERVER_URL",
        dict.fromkeys(("TRACKIO_SPACE_ID", "TRACKIO_SERVER_URL", "TRACKIO_DATASET_ID", "TRACKIO_BUCKET_ID"), ""),
        {"trackio:init": dict.fromkeys(("space_id", "server_url", "dataset_id", "bucket_id"))},
    ),
    _Logger(
        "DVC Studio", "studio.datachain.ai", "DVC_STUDIO_URL", {"DVC_STUDIO_OFFLINE": "true"},
        {"dvclive:Live.__init__": {}},
    ),
)  # fmt: skip
_SIGN_INS_AND_SYNCS = {
    "wandb:login": "W&B",
    "comet_ml:login": "Comet",
    "swanlab:login": "SwanLab",
    "trackio:sync": "Trackio",
}
_NO_TELEMETRY = {"WANDB_ERROR_REPORTING": "false", "COMET_ERROR_TRACKING_ENABLE": "0", "DVC_NO_ANALYTICS": "1"}
_NO_TELEMETRY |= {"MLFLOW_DISABLE_TELEMETRY": "true", "HF_HUB_DISABLE_TELEMETRY": "1"}
_WANDB_READS = ("read_", "download_", "features_", "auth_")


def variables() -> dict[str, str]:
    """For all processes of a trial, in any language."""
    off = (logger.variables for logger in _LOGGERS if not policy.is_allowed(logger.host))
    return functools.reduce(dict.__or__, off, _NO_TELEMETRY)


def switch_off() -> None:
    by_name = {logger.name: logger for logger in _LOGGERS}
    for logger in _LOGGERS:
        for function, arguments in logger.arguments.items():
            _unless_allowed(logger, function, functools.partial(_call_with, arguments))
    for function, name in _SIGN_INS_AND_SYNCS.items():
        _unless_allowed(by_name[name], function, _skip)
    _unless_allowed(_WANDB, "wandb:init", _start_wandb_run)
    patch_after_import("wandb.apis.public.service_api", "ServiceApi.send_api_request", _ask_wandb)
    patch_after_import("aim", "Repo.__init__", _open_aim_repo)
    mlflow_stores.divert()


def _unless_allowed(logger: _Logger, function: str, instead: Callable[..., Any]) -> None:
    def call(original: Any, *args: Any, **kwargs: Any) -> Any:
        if policy.is_allowed(logger.host):
            return original(*args, **kwargs)
        policy.note_switched_off(logger.name, logger.host)
        os.environ.update(logger.variables)  # the script may have set them
        return instead(original, *args, **kwargs)

    module, _, name = function.partition(":")
    patch_after_import(module, name, call)


def _call_with(forced: dict[str, Any], function: Any, *args: Any, **kwargs: Any) -> Any:
    """Those that this release of the library lacks are left out."""
    import inspect  # every Python process of a trial loads this file, and few get here

    names, given = list(inspect.signature(function).parameters), list(args)
    for name in forced.keys() & names:
        if names.index(name) < len(given):
            given[names.index(name)] = forced[name]
        else:
            kwargs[name] = forced[name]
    return function(*given, **kwargs)


def _skip(function: Any, *args: Any, **kwargs: Any) -> bool:
    return True


def _start_wandb_run(init: Any, *args: Any, **kwargs: Any) -> Any:
    """A disabled run would answer `use_artifact` with None, and the script could not download its data."""
    wandb: Any = sys.modules["wandb"]

    def use_artifact(artifact_or_name: Any, type: str | None = None, *args: Any, **options: Any) -> Any:
        if not isinstance(artifact_or_name, str):
            return artifact_or_name
        place = {name: kwargs[name] for name in ("entity", "project") if kwargs.get(name)}
        return wandb.Api(place).artifact(artifact_or_name, type)

    if (run := _call_with({"mode": "disabled"}, init, *args, **kwargs)) is not None:
        run.use_artifact = wandb.use_artifact = use_artifact
    return run


def _ask_wandb(send: Any, api: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
    """`wandb.Api` leaves its requests to a Go program."""
    kind = request.WhichOneof("request") or ""
    is_query = kind == "graphql_request" and not policy.is_mutation(request.graphql_request.query)
    if not (is_query or kind.startswith(_WANDB_READS) or policy.is_allowed(api.base_url)):
        raise PermissionError(policy.note_refused("a change through wandb.Api", api.base_url))
    return send(api, request, *args, **kwargs)


def _open_aim_repo(initialise: Any, repo: Any, path: str, **options: Any) -> Any:
    """One on a server becomes a folder that goes with the trial."""
    if path.startswith(("aim://", "ssh://")) and not policy.is_allowed(path):
        policy.note_switched_off("Aim's server", path)
        path, options["init"] = policy.scratch_folder("aim"), True
    return initialise(repo, path, **options)
