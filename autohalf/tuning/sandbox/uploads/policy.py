"""Which requests write, which hosts may be written to, and the notes on what was held back."""

import contextlib
import json
import os
import re
from urllib.parse import parse_qs, urlsplit

FOLDER_VARIABLE = "AUTOHALF_TRIAL_UPLOADS"  # holds the notes, and the stand-ins for programs
NOTE_PREFIX = "autohalf held back: "
_READING_METHODS = ("GET", "HEAD", "OPTIONS", "PROPFIND", "TRACE", "CONNECT")
_READING_PATHS = re.compile(
    r"""
    /paths-info(/|$) | /api/validate-yaml$  # the Hugging Face Hub
    | /git-upload-pack$ | /info/lfs/objects/batch$  # git fetch; the second only asks where files are
    | /oauth2?/(v[\d.]+/)?token$ | ^(/latest/api|/v1)?/token$ | :generate(Access|Id)Token$  # signing in to a cloud
    | /mlflow/.+/(search|get-latest-versions|credentials-for-read)$  # MLflow
    | /(tasks|models|projects)\.get_(all|by_id)\w*$ | /auth\.login$  # ClearML
    | /\w+\.\w+ApiService/(Get|List|Download)\w+$  # Kaggle
    """,
    re.VERBOSE,
)
_SIGN_IN_HOSTS = re.compile(r"sts(\.[\w-]+)?\.amazonaws\.com")
_noted: set[str] = set()


def is_held_back(method: str, host: str, target: str, body: object = None) -> bool:
    """`host` may have a port, and `target` is the path with its query."""
    if method.upper() in _READING_METHODS or is_allowed(host):
        return False
    url = urlsplit(target)
    if url.path == "/latest/api/token":  # a cloud machine's credentials are asked for with PUT
        return False
    if method.upper() != "POST":
        return True
    if url.path.rstrip("/").endswith("/graphql"):
        return not _is_graphql_query(body)
    is_s3_select = "select-type" in parse_qs(url.query)
    return not (_READING_PATHS.search(url.path) or _SIGN_IN_HOSTS.fullmatch(_parts(host)[0]) or is_s3_select)


def _is_graphql_query(body: object) -> bool:
    with contextlib.suppress(ValueError, LookupError, TypeError):
        return not is_mutation(json.loads(body)["query"])  # type: ignore[arg-type]
    return False


def is_mutation(graphql: str) -> bool:
    return bool(re.search(r"\bmutation\b", graphql))


def is_allowed(host: str) -> bool:
    """An entry of --allow-upload covers its subdomains, and every port unless it names one."""
    name, port = _parts(host)
    entries = map(_parts, os.environ.get("AUTOHALF_ALLOW_UPLOAD", "").split(","))
    return any(entry and f".{name}".endswith(f".{entry}") and only in (None, port) for entry, only in entries)


def _parts(address: str) -> tuple[str, int | None]:
    """Of a host or a URL. The usual ports count as none."""
    address = address.strip()
    address = f"[{address}]" if address.count(":") > 1 and not set("[/") & set(address) else address
    try:
        url = urlsplit(address if "://" in address else f"//{address}")
        return (url.hostname or "").rstrip("."), None if url.port in (80, 443) else url.port
    except ValueError:
        return "", None


def note_refused(what: str, host: str) -> str:
    """Returns the note."""
    return _note(f"refused {host}", f"{what} was refused. {_how_to_allow(host)}")


def note_refused_request(method: str, host: str, target: str) -> str:
    # A webhook's path is its password, and notes end up in reports.
    path = re.sub(r"(?<=/)(?=[^/]*\d)[^/]{16,}", "...", urlsplit(target).path)[:100]
    return note_refused(f"the request {method} {host}{path}", host)


def note_discarded(service: str, host: str) -> None:
    _note(f"discarded {host}", f"uploads to {service} were thrown away. {_how_to_allow(host)}")


def note_switched_off(logger: str, host: str) -> None:
    _note(f"logger {logger}", f"logging to {logger} was switched off. {_how_to_allow(host)}")


def scratch_folder(name: str) -> str:
    """One that all processes of a trial share, and that is deleted with it."""
    os.makedirs(folder := os.path.join(os.environ[FOLDER_VARIABLE], name), exist_ok=True)
    return folder


def _how_to_allow(host: str) -> str:
    return f"To let trials really send data there, pass --allow-upload {_parts(host)[0] or 'HOST'}"


def _note(key: str, text: str) -> str:
    """In a file, because the script may hide its children's output, and only the end of its own is kept."""
    if key not in _noted and (folder := os.environ.get(FOLDER_VARIABLE)):
        _noted.add(key)
        with contextlib.suppress(OSError), open(os.path.join(folder, "notes"), "a", encoding="ascii") as notes:
            notes.write(json.dumps([key, text]) + "\n")
    return text


def read_notes(folder: str) -> list[str]:
    """One for each host, from all processes of a trial."""
    found: dict[str, str] = {}
    with contextlib.suppress(OSError, ValueError), open(os.path.join(folder, "notes"), encoding="ascii") as notes:
        for key, text in map(json.loads, notes):
            found.setdefault(key, "".join(letter if letter.isprintable() else "?" for letter in text))
    return list(found.values())
