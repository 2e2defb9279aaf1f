"""Tells from a command's words whether curl, git, aws or a similar program would upload, and to which host."""

import os
import re
import subprocess
from collections.abc import Callable, Sequence

from . import policy

_BUCKET = re.compile(r"(s3|gs)://")
_SSH_PLACE = re.compile(r"(?:\w+://)?(?:[^@/:]+@)?([\w.][\w.-]*):|\w+://(?:[^@/]+@)?([\w.-]+)")
_LONG_SWITCH = re.compile(
    r"--(recursive|quiet|verbose|progress|delete.*|no-.+|dry-?run|only-show-errors|size-only|exact-timestamps|archive"
    r"|compress|partial|update|checksum|ignore-existing|follow-symlinks|continue-on-error|fast-list|.+=.*)"
)
_CURL_SENDS = re.compile(r"--(data(-\w+)?|form(-string)?|json)|-[fgiIkLNOqsSv#]*[dF].*", re.DOTALL)
_CURL_UPLOADS = re.compile(r"--upload-file|-[fgiIkLNOqsSv#]*T.*")
_ADDRESS = re.compile(r"(?:\w+://)?(?:[^@/\s]+@)?(?P<host>[\w.-]+(?::\d+)?|\[[\w:]+\](?::\d+)?)(?P<target>[/?]\S*)?")


def is_held_back(program: str, words: Sequence[str]) -> bool:
    """`program` is the real one. If it must not run, that is noted."""
    name = os.path.basename(program)
    host = HOSTS[name](program, list(words)) if name in HOSTS else None
    if host is None or policy.is_allowed(host):
        return False
    policy.note_refused(f"a command that sends data to {host} with {name}", host)
    return True


def _value(words: list[str], *options: str) -> str | None:
    for word, following in zip(words, [*words[1:], ""], strict=True):
        if word in options:
            return following
        if word.partition("=")[0] in options:
            return word.partition("=")[2]
    return None


def _request_host(method: str, words: list[str], body: str | None) -> str | None:
    urls = [word for word in words if re.match(r"\w+://", word)]
    # Without a scheme, an address can only be told from an option's value by how it looks.
    urls = urls or [word for word in words if re.fullmatch(r"localhost\S*|[\w-]+(\.[\w-]+)+([:/]\S*)?", word)][-1:]
    found = [(url["host"], url["target"] or "/") for url in filter(None, map(_ADDRESS.fullmatch, urls))]
    held = (host for host, target in found or [("HOST", "/")] if policy.is_held_back(method, host, target, body))
    return next(held, None)


def _curl(program: str, words: list[str]) -> str | None:
    words = [part for word in words for part in re.sub(r"^-[fgikLqsSv]*X(\w*)$", "-X\0\\1", word).split("\0") if part]
    sends = any(map(_CURL_SENDS.fullmatch, words)) and not {"-G", "--get"} & set(words)
    implied = "PUT" if any(map(_CURL_UPLOADS.fullmatch, words)) else "POST" if sends else "GET"
    body = _value(words, "-d", "--data", "--data-raw", "--json")
    return _request_host(_value(words, "-X", "--request") or implied, words, body)


def _wget(program: str, words: list[str]) -> str | None:
    body = _value(words, "--post-data", "--post-file")
    return _request_host(_value(words, "--method") or ("GET" if body is None else "POST"), words, body)


def _git(program: str, words: list[str]) -> str | None:
    at = 0
    while at < len(words) and words[at].startswith("-"):
        at += 2 if words[at] in ("-C", "-c", "--git-dir", "--work-tree", "--namespace") else 1
    options, command = words[:at], words[at + (words[at : at + 1] in (["lfs"], ["subtree"])) :]
    if command[:1] != ["push"]:
        return None
    remote = next((word for word in command[1:] if not word.startswith("-")), None)
    asked = [program, *options, "ls-remote", "--get-url", *filter(None, [remote])]  # this contacts nobody
    url = subprocess.run(asked, capture_output=True, text=True, errors="replace").stdout.strip()
    place = _ADDRESS.fullmatch(url) if "://" in url else None
    return place["host"] if place else _ssh_host(url) or "localhost"


def _ssh_host(word: str) -> str | None:
    return (place := _SSH_PLACE.match(word)) and (place[1] or place[2])  # type: ignore[return-value]


def _remote_target(words: list[str], is_remote: Callable[[str], object]) -> str | None:
    """The last remote operand of a copy, unless a local one follows it. An unknown option counts as taking a value."""
    places = [at for at, word in enumerate(words) if is_remote(word)]
    rest = iter(words[places[-1] + 1 :] if places else ["local"])
    for word in rest:
        if word == "-" or not word.startswith("-"):
            return None
        if word.startswith("--") and not _LONG_SWITCH.fullmatch(word):
            next(rest, None)
    return words[places[-1]]


def _changes_bucket(words: list[str]) -> bool:
    if {"cp", "sync", "rsync"} & set(words):
        return _remote_target(words, _BUCKET.match) is not None
    changes = {"mv", "rm", "mb", "rb", "put", "del", "pipe", "compose", "setmeta", "create", "delete", "update"}
    return bool(changes & set(words)) and any(map(_BUCKET.match, words))


def _s3(program: str, words: list[str]) -> str | None:
    calls_api = "s3api" in words and any(re.match(r"(put|delete|create|copy|upload|complete)-", word) for word in words)
    endpoint = _value(words, "--endpoint-url") or os.environ.get("AWS_ENDPOINT_URL_S3")
    place = _ADDRESS.fullmatch(endpoint or os.environ.get("AWS_ENDPOINT_URL", ""))
    return (place["host"] if place else "amazonaws.com") if calls_api or _changes_bucket(words) else None


def _google(program: str, words: list[str]) -> str | None:
    return "storage.googleapis.com" if _changes_bucket(words) else None


def _azcopy(program: str, words: list[str]) -> str | None:
    is_remote = re.compile(r"https?://").match
    removed = next(filter(is_remote, words), None) if {"remove", "rm", "make"} & set(words) else None
    target = _remote_target(words, is_remote) if {"copy", "cp", "sync"} & set(words) else removed
    return (place := _ADDRESS.fullmatch(target or "")) and place["host"]  # type: ignore[return-value]


def _scp(program: str, words: list[str]) -> str | None:
    if "--remove-source-files" in words:
        return next(filter(None, map(_ssh_host, words)), None)
    return _ssh_host(_remote_target(words, _ssh_host) or "")


def _rclone(program: str, words: list[str]) -> str | None:
    """The name of a remote stands for its host."""
    changes = {"move", "moveto", "delete", "deletefile", "purge", "mkdir", "rmdir", "rcat", "touch", "bisync"}
    if changes & set(words):
        return next(filter(None, map(_ssh_host, words)), None)
    return _scp(program, words) if {"copy", "copyto", "sync", "copyurl"} & set(words) else None


HOSTS: dict[str, Callable[[str, list[str]], str | None]] = {
    "curl": _curl,
    "wget": _wget,
    "git": _git,
    **dict.fromkeys(("aws", "s3cmd", "s5cmd"), _s3),
    **dict.fromkeys(("gsutil", "gcloud"), _google),
    "azcopy": _azcopy,
    **dict.fromkeys(("scp", "rsync"), _scp),
    "rclone": _rclone,
}
