"""Whether a script holds something that the protection does not give each run a copy of: a port, or shared memory."""

import contextlib
import os
import re
from pathlib import Path

from ...sandbox import linux

# Not the names that torch, CUDA, OpenMP and multiprocessing make up for each process.
_SHARED_MEMORY = re.compile(r"/dev/shm/(?!torch_|cuda|nccl|__KMP|sem\.|psm_|pym-)(?!.*\(deleted\))\S")
_LOOPBACK = re.compile(r"(7F|^0{24}01000000):")  # as /proc writes 127.x.x.x and ::1
_LISTENING = "0A"


def is_shared_memory(text: str) -> bool:
    return bool(_SHARED_MEMORY.search(text))


def are_held() -> bool:
    """By this process or one that it started. A connection to a server on this machine counts too."""
    held = [name for pid in (os.getpid(), *linux.descendants(os.getpid())) for name in _held_by(Path(f"/proc/{pid}"))]
    if any(map(is_shared_memory, held)):
        return True
    for protocol in ("tcp", "tcp6", "udp", "udp6"):
        with contextlib.suppress(OSError):
            for row in map(str.split, Path("/proc/net", protocol).read_text().splitlines()[1:]):
                is_local = protocol.startswith("udp") or row[3] == _LISTENING or _LOOPBACK.search(row[2])
                if is_local and f"socket:[{row[9]}]" in held:
                    return True
    return False


def _held_by(process: Path) -> list[str]:
    found = []
    with contextlib.suppress(OSError):
        found.append((process / "maps").read_text(errors="replace"))
        for descriptor in list((process / "fd").iterdir()):
            with contextlib.suppress(OSError):
                found.append(os.readlink(descriptor))
    return found
