"""Reads a rank's place from torchrun's or Slurm's variables, and leaves the process one card, its own."""

import os
import re
import sys

import torch

from . import torch_private
from .refusals import note

_RESTARTED = "AUTOHALF_RESTARTED"


def is_launched() -> bool:
    """Gives a task of `srun` the variables that torchrun would have set."""
    given = os.environ
    # A batch script has SLURM_NTASKS too, although it is one process.
    if "WORLD_SIZE" not in given and int(given.get("SLURM_STEP_NUM_TASKS", "1")) > 1:
        given["WORLD_SIZE"] = given["SLURM_STEP_NUM_TASKS"]
    if "WORLD_SIZE" in given and "RANK" not in given and "SLURM_PROCID" in given:
        given.update(RANK=given["SLURM_PROCID"], LOCAL_RANK=given.get("SLURM_LOCALID", "0"))
        if "MASTER_ADDR" not in given:
            given["MASTER_ADDR"] = _first_host(given["SLURM_STEP_NODELIST"])
        job, step = (int(given.get(name, "0")) for name in ("SLURM_JOB_ID", "SLURM_STEP_ID"))
        given.setdefault("MASTER_PORT", str(15000 + (job * 16 + step) % 15000))
    return "WORLD_SIZE" in given


def _first_host(nodes: str) -> str:
    """Of a list such as "gpu[03-05,09],big1"."""
    return re.sub(r"\[(\w+)[^]]*\]", r"\1", nodes).split(",")[0]


def take_own_card() -> str:
    """So that "cuda", "cuda:0", `.cuda()` and DataParallel all mean it. Returns the backend for the process group."""
    backend = os.environ.get("AUTOHALF_BACKEND")
    if not (cards := torch.cuda.device_count()):
        return backend or "gloo"
    local = int(os.environ.get("LOCAL_RANK", "0"))
    # Slurm may have bound a card to each task, but not to each of the ranks that a task's torchrun starts.
    is_bound = cards == 1 and "SLURM_PROCID" in os.environ and "TORCHELASTIC_RUN_ID" not in os.environ
    if local >= cards and not (is_bound or backend == "gloo" or _RESTARTED in os.environ):
        raise RuntimeError(f"autohalf: local rank {local} has no GPU of its own, as there are only {cards}")
    if cards > 1:
        _hide_all_but(local % cards)
        if torch_private.cards_of_the_driver() > 1:
            _start_again()
    return backend or "cpu:gloo,cuda:nccl"


def _hide_all_but(place: int) -> None:
    """On ROCm, HIP's variable outranks CUDA's, and both count among the cards that ROCR_VISIBLE_DEVICES leaves."""
    names = ["HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"] if torch.version.hip else ["CUDA_VISIBLE_DEVICES"]
    visible = next(filter(None, map(os.environ.get, names)), None)
    os.environ.update(dict.fromkeys(names, visible.split(",")[place].strip() if visible else str(place)))


def _start_again() -> None:
    """The driver reads the variables once, and even `torch.cuda.is_available()` in an imported file makes it do so."""
    if _RESTARTED in os.environ or not sys.executable:
        raise RuntimeError("autohalf: the script uses the GPU before autohalf.configure; move that line up")
    note("the GPU was asked for before autohalf.configure, so this rank starts again with its own card only")
    sys.stdout.flush()
    sys.stderr.flush()
    os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], {**os.environ, _RESTARTED: "1"})
