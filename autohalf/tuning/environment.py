"""The environment variables and cache folders of a trial."""

import os
from pathlib import Path

_SERVICES_OFF = {
    "WANDB_MODE": "disabled",
    "COMET_MODE": "offline",
    "COMET_START_ONLINE": "0",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "SWANLAB_MODE": "disabled",
    "MLFLOW_TRACKING_URI": "sqlite:///mlflow-trial.db",  # relative, so it is thrown away with the trial
    "MPLBACKEND": "Agg",  # plt.show() would wait for a window to be closed
}


def trial_environment(own_cache: Path) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("AUTOHALF")}
    compilers = {"TRITON_CACHE_DIR": str(own_cache / "triton"), "TORCHINDUCTOR_CACHE_DIR": str(own_cache / "inductor")}
    return {"PYTHONHASHSEED": "0", **inherited, **_SERVICES_OFF, **compilers, "PYTHONUNBUFFERED": "1"}


def download_caches(project: Path) -> list[Path]:
    """These stay writable, so that a model is downloaded once and not once a trial."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    defaults = (cache / "huggingface", cache / "torch" / "hub", Path.home() / ".nv")
    homes = os.environ.get("HF_HOME"), os.environ.get("TORCH_HOME")
    named = [Path(home, "hub") for home in homes if home]
    existing = [Path(os.path.realpath(folder)) for folder in (*defaults, *named) if os.path.isdir(folder)]
    return [folder for folder in existing if not project.is_relative_to(folder)]
