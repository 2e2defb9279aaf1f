"""Everything on which a trial's outcome depends. A study goes on only while all of it is the same."""

import contextlib
import hashlib
import json
import os
import platform
from typing import Any

from ... import __version__
from ...convert.conversion import Converter
from ..measurement import Measurement
from ..request import Request

LARGEST_HASHED = 1 << 20


def identity_of(converter: Converter, request: Request, original: Measurement) -> dict[str, Any]:
    project = converter.project
    identity = {
        "script": project.command,
        "args": request.script_arguments,
        "sources": {name: hashlib.sha256(file.data).hexdigest() for name, file in project.files.items()},
        "inputs": {os.path.relpath(path, project.root): _fingerprint(path) for path in original.inputs},
        "settings": request.base.changes(),
        "rules": sorted(converter.rules),
        "plain": converter.plain,
        "ranks": request.nproc_per_node,
        "memory": request.max_memory,
        "limits": [request.trial_timeout, request.allow_write],
        "device": original.device,
        "processor": _processor() if original.device == "cpu" else None,
        "torch": original.torch_version,
        "python": platform.python_version(),
        "autohalf": __version__,
    }
    # Only where given, so that a study from before these options goes on.
    identity |= {"pinned": sorted(request.pinned)} if request.pinned else {}
    identity |= {"command": request.launch.command} if request.launch else {}
    return json.loads(json.dumps(identity))


def _processor() -> str:
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as file:
        return next(
            (line.partition(":")[2].strip() for line in file if line.startswith("model name")), platform.machine()
        )
    return platform.machine()


def _fingerprint(path: str) -> str | None:
    """Configuration by its content, and data by its size."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return f"{os.path.getsize(path)} {hashlib.sha256(file.read(LARGEST_HASHED)).hexdigest()[:16]}"
    return None
