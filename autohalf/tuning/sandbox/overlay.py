"""A private view of the file system in which every write lands in a scratch folder, or is refused."""

import contextlib
import os
import re
from collections.abc import Iterable
from pathlib import Path

from . import linux

_KERNEL = tuple(map(Path, ("/proc", "/sys", "/dev")))
_SYSTEM = tuple(map(Path, ("/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc", "/boot", "/run", "/snap")))
_KEPT_ON_REMOUNT = os.ST_NOSUID | getattr(os, "ST_NODEV", 0) | getattr(os, "ST_NOEXEC", 0)


def enter(project: Path, scratch: Path, kept: Iterable[Path]) -> None:
    """From here on, this process and its children change real files only inside the `kept` folders."""
    privileged = _enter_namespace()
    mounts = _mount_points()
    handles = {folder: os.open(folder, os.O_PATH) for folder in (scratch, *kept)}
    layers = _Layers(f"/proc/self/fd/{handles[scratch]}", privileged)
    covered = layers.cover(Path("/"), mounts, project)
    if not any(project.is_relative_to(folder) for folder in covered):
        raise OSError(layers.failure or f"no overlay can cover {project}, which holds a mount point")
    for folder, handle in handles.items():
        if folder != scratch:
            linux.mount(f"/proc/self/fd/{handle}", str(folder), flags=linux.MS_BIND | linux.MS_REC)
        os.close(handle)
    for point in mounts:
        if not any(point.is_relative_to(f) for f in (*_KERNEL, *covered, *handles)):
            _make_read_only(point)


def _enter_namespace() -> bool:
    user, group = os.getuid(), os.getgid()
    try:
        linux.unshare(linux.CLONE_NEWNS)
        privileged = True
    except OSError:
        linux.unshare(linux.CLONE_NEWUSER | linux.CLONE_NEWNS)
        for name, text in (("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1")):
            Path("/proc/self", name).write_text(text)
        privileged = False
    linux.mount("none", "/", flags=linux.MS_REC | linux.MS_PRIVATE)
    return privileged


def _mount_points() -> set[Path]:
    fields = (line.split(b" ")[4] for line in Path("/proc/self/mountinfo").read_bytes().splitlines())
    return {Path(os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda m: bytes([int(m[1], 8)]), field))) for field in fields}


def _make_read_only(point: Path) -> None:
    try:
        flags = os.statvfs(point).f_flag
    except OSError:
        return  # what cannot be reached cannot be written
    if not flags & os.ST_RDONLY:
        read_only = linux.MS_REMOUNT | linux.MS_BIND | linux.MS_RDONLY
        linux.mount("none", str(point), flags=read_only | flags & _KEPT_ON_REMOUNT)


class _Layers:
    def __init__(self, scratch: str, privileged: bool) -> None:
        self.scratch, self.count, self.failure = scratch, 0, ""
        # Without redirect_dir, which needs privilege, renaming an existing folder fails with EXDEV.
        self.variants = ["redirect_dir=on", "userxattr"] if privileged else ["userxattr"]

    def cover(self, folder: Path, mounts: set[Path], project: Path) -> list[Path]:
        """An overlay would hide the mounts below it, so such a folder is covered child by child."""
        is_system = folder in _SYSTEM and not project.is_relative_to(folder)
        if folder in _KERNEL or is_system or os.path.islink(folder) or not os.path.isdir(folder):
            return []
        if folder != folder.parent and not any(point != folder and point.is_relative_to(folder) for point in mounts):
            return [folder] if self._mount(folder, project) else []
        with contextlib.suppress(OSError):
            return [done for child in sorted(folder.iterdir()) for done in self.cover(child, mounts, project)]
        return []

    def _mount(self, folder: Path, project: Path) -> bool:
        self.count += 1
        upper, work = f"{self.scratch}/upper{self.count}", f"{self.scratch}/work{self.count}"
        try:
            os.mkdir(work)
            # Without root, the kernel cannot copy another user's folder up, such as /data/users above the project.
            for path in [folder, *(above for above in reversed(project.parents) if folder in above.parents)]:
                (made := Path(upper, path.relative_to(folder))).mkdir()
                made.chmod(path.stat().st_mode | 0o700)
            lower = os.open(folder, os.O_PATH)  # by number, because a comma or a colon in a path would end the option
        except OSError as error:
            self.failure = str(error)
            return False
        try:
            for variant in self.variants:
                try:
                    options = f"lowerdir=/proc/self/fd/{lower},upperdir={upper},workdir={work},{variant}"
                    linux.mount("overlay", str(folder), "overlay", options=options)
                    return True
                except OSError as error:
                    self.failure = str(error)
            return False
        finally:
            os.close(lower)
