"""How many runs of a script can start side by side on one GPU without changing what any of them shows."""

import contextlib
import re
import sys
from pathlib import Path

from ...common.cores import available_cores
from ..candidates.trials import Trial
from ..measurement import Measurement
from ..request import Request

MOST_RUNS, CORES_A_RUN = 8, 2
# The runtime leaves graphs out when under 30% of the GPU is free, and fp32 copies when under twice its peak is.
LEAST_FREE, KEPT_FREE, PEAKS_FREE = 0.32, 0.35, 2
GROWTH, CUDA_CONTEXT = 1.1, 1e9  # of a trial over the original; bytes
COMPILER_MEMORY, HOST_SHARE = 3e9, 0.7


def runs_at_once(original: Trial, request: Request, protection: str) -> int | str:
    """Or why they run one at a time, where that is news."""
    found = original.measurement
    if original.status != "ok" or request.one_at_a_time or sys.platform != "linux":
        return 1
    if not (found.free_memory and found.device_memory and found.peak_memory):
        return 1
    if found.ranks > 1 or request.nproc_per_node or len(request.gpus) > 1 or request.storage:
        return 1
    kept_free = max(KEPT_FREE * found.device_memory, PEAKS_FREE * found.peak_memory)
    on_gpu = (found.free_memory + found.peak_memory - kept_free) // (GROWTH * found.peak_memory + CUDA_CONTEXT)
    on_host = HOST_SHARE * _available_host_memory() // ((found.host_memory or 0) + COMPILER_MEMORY)
    on_cores = available_cores() // CORES_A_RUN
    obstacles = {
        "the script holds a port or named shared memory": found.needs_the_machine,
        "other processes start the training": found.seat or request.launch,
        "what they change is not all thrown away": protection == "unenforced"
        or request.allow_write
        or request.allow_upload,
        "--run-steps needs start-up times from a quiet machine": request.run_steps,
        "cuDNN's autotuner needs a quiet GPU": found.has_convolutions,
        "the GPU's memory has no room for two": on_gpu < 2,
        "the host's memory has no room for two": on_host < 2,
        "there are too few cores for two": on_cores < 2,
    }
    return next(filter(obstacles.get, obstacles), None) or int(min(MOST_RUNS, on_gpu, on_host, on_cores))


def was_crowded(found: Measurement) -> bool:
    """Whether the others left it so little memory that it may have run differently."""
    needed = max(LEAST_FREE * (found.device_memory or 0), PEAKS_FREE * (found.peak_memory or 0))
    return found.free_memory is not None and found.free_memory < needed


def _available_host_memory() -> float:
    found = re.search(r"MemAvailable: *(\d+)", Path("/proc/meminfo").read_text())
    available = 1024 * int(found[1]) if found else 0
    for limit in ("memory.max", "memory/memory.limit_in_bytes"):  # of a container
        with contextlib.suppress(OSError, ValueError):
            available = min(available, int(Path("/sys/fs/cgroup", limit).read_text()))
    return available
