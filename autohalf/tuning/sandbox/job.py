"""What the tuner hands to a supervisor."""

from dataclasses import dataclass, field

SETUP_FAILED = 97  # the supervisor's exit status when the protection could not be put in place
DEVICES = ("/dev", "/proc")  # always writable: the GPU, and the shared memory of loader workers


@dataclass(frozen=True)
class Job:
    protection: str  # "overlay", "copy" (held by Landlock) or "unenforced" (the copy alone)
    project: str
    folder: str  # the current one
    scratch: str  # deleted when the job ends
    command: list[str]  # relative to `folder`
    kept: list[str] = field(default_factory=list)  # folders whose changes are real: caches, and the trial's result
    sources: list[str] = field(default_factory=list)
    arguments: list[str] = field(default_factory=list)  # the user's own, which follow the command
    replacements: dict[str, str] = field(default_factory=dict)  # source file -> file that holds its converted text
