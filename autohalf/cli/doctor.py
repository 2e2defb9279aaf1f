"""`autohalf doctor`: what keeps this machine from its expected speed, and how trials are kept from its files."""

import importlib.util
import os
import shutil
import subprocess
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ..common.cores import available_cores
from ..common.errors import CommandError
from ..convert.output.terminal import printable
from ..tuning.sandbox.protection import choose_protection

BUSY_PERCENT = 10
LITTLE_SHARED_MEMORY = 1 << 30
FEW_CORES = 4


class Check(NamedTuple):
    topic: str
    is_fine: bool
    text: str


def doctor() -> None:
    for check in checks():
        print(printable(f"{'ok' if check.is_fine else '!!'}  {check.topic:<15}{check.text}"), flush=True)


def checks() -> Iterator[Check]:
    busy = list(_other_users())  # before torch takes memory of its own
    yield from _torch()
    yield _c_compiler()
    yield from busy
    yield from _loading()
    yield _protection()


def _torch() -> Iterator[Check]:
    try:
        import torch
    except Exception as error:
        yield Check("torch", False, f"it cannot be imported ({error})")
        return
    from autohalf_kernels import triton_runs_on

    if torch.version.cuda is None and torch.version.hip is None:
        yield Check("torch", False, f"{torch.__version__} is a CPU-only build; install one for your GPU")
        return
    yield Check("torch", True, torch.__version__)
    if not torch.cuda.is_available():
        yield Check("GPU", False, "torch sees none; check the driver and CUDA_VISIBLE_DEVICES")
        return
    yield Check("GPU", True, torch.cuda.get_device_name())
    if torch.cuda.get_device_capability()[0] >= 8:
        yield Check("bf16", True, "native")
    else:
        yield Check("bf16", False, "not native: fp16 with loss scaling is used, and O3 steps down to O2")
    if triton_runs_on(torch.device("cuda", torch.cuda.current_device())):
        yield Check("Triton", True, "runs")
    else:
        state = "cannot launch a kernel" if importlib.util.find_spec("triton") else "not installed"
        yield Check("Triton", False, f"{state}: no O3, fused loss or compiling")


def _c_compiler() -> Check:
    names = [os.environ["CC"]] if os.environ.get("CC") else ["gcc", "clang"]
    if (found := next(filter(None, map(shutil.which, names)), None)) is None:
        return Check("C compiler", False, f"no {' or '.join(names)} on PATH; Triton and torch.compile need one")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return Check("C compiler", False, "Python's headers are missing (python3-dev); Triton needs them")
    return Check("C compiler", True, found)


def _other_users() -> Iterator[Check]:
    query = [
        "nvidia-smi",
        "--query-gpu=index,utilization.gpu,memory.used,memory.total",
        "--format=csv,noheader,nounits",
    ]
    try:
        rows = subprocess.run(query, capture_output=True, text=True, timeout=20, check=True).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return
    for fields in ([field.strip() for field in row.split(",")] for row in rows):
        if len(fields) == 4 and all(map(str.isdecimal, fields)):  # a partitioned card answers [N/A]
            index, load, used, total = map(int, fields)
            is_idle = load < BUSY_PERCENT and 100 * used < BUSY_PERCENT * total
            advice = "" if is_idle else "; trials on it would time the other work too"
            yield Check(f"load of GPU {index}", is_idle, f"{load}% busy, {used} of {total} MiB in use{advice}")


def _loading() -> Iterator[Check]:
    cores = available_cores()
    advice = "" if cores >= FEW_CORES else "; too few for loader workers to gain much"
    yield Check("cores", not advice, f"{cores}{advice}")
    if os.path.isdir("/dev/shm"):
        free = shutil.disk_usage("/dev/shm").free
        advice = "" if free >= LITTLE_SHARED_MEMORY else "; loader workers may run out (Docker: --shm-size)"
        yield Check("shared memory", not advice, f"{free / 2**20:,.0f} MiB free{advice}")


def _protection() -> Check:
    try:
        found = choose_protection("auto", Path.cwd().resolve(), allow_unprotected=True)
    except CommandError as error:
        return Check("protection", False, str(error))
    meanings = {
        "overlay": "overlay: a trial's writes are thrown away",
        "copy": "copy: trials run in a copy of the project, and the kernel refuses other writes",
    }
    unenforced = "none that the kernel enforces; tune needs --allow-unprotected"
    return Check("protection", found in meanings, meanings.get(found, unenforced))
