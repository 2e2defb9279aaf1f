"""Which card a rank takes, on a machine whose cards are pretended."""

import os
import sys

import pytest
import torch

from autohalf.runtime.core import launchers, torch_private

CUDA, HIP = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"
SRUN = {"SLURM_STEP_NUM_TASKS": "8", "SLURM_PROCID": "6", "SLURM_LOCALID": "2", "SLURM_STEP_NODELIST": "n[03-04,9],m"}


@pytest.fixture
def machine(monkeypatch):
    def set_up(variables, cards, *, rocm=False, is_touched=False):
        restarts = []
        monkeypatch.setattr(os, "environ", dict(variables))
        monkeypatch.setattr(os, "execve", lambda *given: restarts.append(given))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: cards)
        monkeypatch.setattr(torch.version, "hip", "6.4" if rocm else None)
        monkeypatch.setattr(torch_private, "cards_of_the_driver", lambda: cards if is_touched else 1)
        return restarts

    return set_up


@pytest.mark.parametrize(
    ("variables", "cards", "rocm", "expected"),
    [
        ({"WORLD_SIZE": "4", "LOCAL_RANK": "2"}, 4, False, {CUDA: "2"}),
        ({"WORLD_SIZE": "2", "LOCAL_RANK": "1", CUDA: "5, GPU-ab"}, 2, False, {CUDA: "GPU-ab"}),
        ({"WORLD_SIZE": "2", "LOCAL_RANK": "1", HIP: "4,6", CUDA: "0,1"}, 2, True, {HIP: "6", CUDA: "6"}),
        ({"WORLD_SIZE": "2", "LOCAL_RANK": "1", "ROCR_VISIBLE_DEVICES": "4,6"}, 2, True, {HIP: "1", CUDA: "1"}),
        (SRUN, 4, False, {CUDA: "2", "RANK": "6", "WORLD_SIZE": "8", "MASTER_ADDR": "n03"}),
        (SRUN | {CUDA: "0", "MASTER_ADDR": "own"}, 1, False, {CUDA: "0", "MASTER_ADDR": "own"}),
        (SRUN | {"WORLD_SIZE": "4", "RANK": "3", "LOCAL_RANK": "1"}, 2, False, {CUDA: "1", "RANK": "3"}),
    ],
)
def test_each_rank_takes_its_own_card(variables, cards, rocm, expected, machine):
    restarts = machine(variables, cards, rocm=rocm)
    assert launchers.is_launched() and launchers.take_own_card() == "cpu:gloo,cuda:nccl"
    assert expected.items() <= os.environ.items() and not restarts


def test_a_batch_script_is_one_process(machine):
    machine({"SLURM_NTASKS": "4", "SLURM_PROCID": "0"}, 4)
    assert not launchers.is_launched()


@pytest.mark.parametrize("variables", [{}, SRUN | {"TORCHELASTIC_RUN_ID": "1"}])
def test_ranks_share_a_card_only_over_gloo(variables, machine):
    machine(variables | {"LOCAL_RANK": "1"}, 1)
    with pytest.raises(RuntimeError, match="no GPU of its own"):
        launchers.take_own_card()
    os.environ["AUTOHALF_BACKEND"] = "gloo"
    assert launchers.take_own_card() == "gloo"


def test_a_rank_that_has_touched_the_gpu_starts_again_once(machine):
    restarts = machine({"LOCAL_RANK": "1"}, 2, is_touched=True)
    launchers.take_own_card()
    ((_, command, variables),) = restarts
    assert command[1:] == sys.orig_argv[1:] and variables[CUDA] == "1"
    restarts = machine(variables, 1)
    assert launchers.take_own_card() == "cpu:gloo,cuda:nccl" and not restarts
    machine(variables | {CUDA: "0,1"}, 2, is_touched=True)  # as if the script set the variable itself
    with pytest.raises(RuntimeError, match="before autohalf.configure"):
        launchers.take_own_card()
