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
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MPLBACKEND": "Agg",  # plt.show() would wait for a window to be closed
}
# Not the user's own: a killed trial could leave a lock in them.
_COMPILER_CACHES = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "NUMBA_CACHE_DIR")


def trial_environment() -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("AUTOHALF")}
    return {"PYTHONHASHSEED": "0", **inherited, **_SERVICES_OFF, "PYTHONUNBUFFERED": "1"}


def cache_variables(shared: Path, scratch: Path) -> dict[str, str]:
    """`shared` lasts for the study, and `scratch` for one run."""
    missing = [name for name, folder in _download_folders().items() if not folder.exists()]
    variables = {name: str(shared / name) for name in (*_COMPILER_CACHES, *missing)}
    return variables | {"MLFLOW_TRACKING_URI": f"sqlite:///{scratch}/mlflow.db"}


def _download_folders() -> dict[str, Path]:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    hugging_face = Path(os.environ.get("HF_HOME") or cache / "huggingface")
    defaults = {"HF_HUB_CACHE": hugging_face / "hub", "HF_DATASETS_CACHE": hugging_face / "datasets"}
    defaults |= {"TORCH_HOME": cache / "torch", "CUDA_CACHE_PATH": Path.home() / ".nv" / "ComputeCache"}
    folders = {name: Path(os.path.realpath(os.environ.get(name) or default)) for name, default in defaults.items()}
    return folders | {"TORCH_HOME": folders["TORCH_HOME"] / "hub"}


def download_caches(project: Path) -> list[Path]:
    """These stay writable, so that a model is downloaded once and not once a trial."""
    return [folder for folder in _download_folders().values() if folder.is_dir() and not project.is_relative_to(folder)]
