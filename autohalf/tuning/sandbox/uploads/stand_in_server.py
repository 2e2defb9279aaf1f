"""Answers a trial's writing requests: as S3, Google Cloud Storage or Azure would, and any other with 403 Forbidden.

It keeps nothing of what it is sent.
"""

import base64
import functools
import hashlib
import http.server
import json
import os
import re
import socketserver
import sys
import threading
import uuid
from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit

from . import policy

_GOOGLE_PATH = re.compile(r"(/upload|/batch)?/storage/v1(/b(/([^/]+))?|$)")


def address() -> tuple[str, int]:
    return _server_of(os.getpid()).server_address  # type: ignore[return-value]


@functools.cache
def _server_of(process: int) -> socketserver.TCPServer:
    """A fork needs its own, since it may outlive its parent."""
    server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), _Handler, bind_and_activate=False)
    server.daemon_threads, server.request_queue_size = True, 128
    server.server_bind()
    server.server_activate()
    threading.Thread(target=server.serve_forever, args=(None,), name="autohalf-uploads", daemon=True).start()
    return server


class _Answer(NamedTuple):
    status: int
    body: str = ""
    headers: dict[str, str] = {}


class _Content:
    """Clients compare the size and the checksums in an answer with their own."""

    def __init__(self) -> None:
        self.start, self.size, self.md5 = b"", 0, hashlib.md5(usedforsecurity=False)
        self.crc32c = sys.modules["google_crc32c"].Checksum() if "google_crc32c" in sys.modules else None

    def add(self, data: bytes) -> None:
        self.start, self.size = self.start + data[: (1 << 16) - len(self.start)], self.size + len(data)
        for checksum in filter(None, (self.md5, self.crc32c)):
            checksum.update(data)

    def as_google_object(self, bucket: str, name: str) -> dict[str, Any]:
        checksums = {"md5Hash": self.md5, "crc32c": self.crc32c}
        encoded = {key: base64.b64encode(value.digest()).decode() for key, value in checksums.items() if value}
        return {"kind": "storage#object", "bucket": bucket, "name": name, "size": str(self.size), **encoded}


_resumable_uploads: dict[str, _Content] = {}


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("do_"):
            return self._serve
        raise AttributeError(name)

    def log_message(self, *args: Any) -> None:
        pass

    def _serve(self) -> None:
        url = urlsplit(self.path)
        query = {name: values[0] for name, values in parse_qs(url.query, keep_blank_values=True).items()}
        content = _resumable_uploads.get(query.get("upload_id", "")) or _Content()
        for data in self._body():
            content.add(data)
        answer = self._answer(url.path, query, content)
        self.send_response(answer.status)
        usual = {"Content-Type": "application/xml" if answer.body.startswith("<") else "application/json"}
        for name, value in (usual | answer.headers).items():
            self.send_header(name, value)
        self.send_header("Content-Length", str(len(body := answer.body.encode())))
        self.send_header("Connection", "close")  # the client's next request may be a read, for the real server
        self.end_headers()
        self.wfile.write(body)

    def _body(self) -> Iterator[bytes]:
        if "chunked" not in self.headers.get("Transfer-Encoding", ""):
            yield from self._read(int(self.headers.get("Content-Length", 0)))
            return
        while size := int(self.rfile.readline().partition(b";")[0].strip() or b"0", 16):
            yield from self._read(size)
            self.rfile.readline()
        while self.rfile.readline().strip():
            pass

    def _read(self, size: int) -> Iterator[bytes]:
        while size > 0 and (data := self.rfile.read(min(size, 1 << 20))):
            size -= len(data)
            yield data

    def _answer(self, path: str, query: dict[str, str], content: _Content) -> _Answer:
        host = self.headers.get("Host", "localhost")
        if re.search(r"/s3(express)?/aws4_request|^AWS \S+:", self.headers.get("Authorization", "")):
            policy.note_discarded("S3", host)
            return self._as_s3(query, content)
        if google := _GOOGLE_PATH.match(path):
            if query.get("upload_id") not in _resumable_uploads:
                policy.note_discarded("Google Cloud Storage", host)
            return self._as_google(path, unquote(google[4] or ""), query, content)
        if "x-ms-version" in self.headers:
            policy.note_discarded("Azure Storage", host)
            is_setting = query.get("comp") in ("metadata", "properties", "tier")
            return _Answer(202 if self.command == "DELETE" else 200 if is_setting else 201, headers={"ETag": '"0"'})
        return _Answer(403, json.dumps({"error": policy.note_refused_request(self.command, host, self.path)}))

    def _as_s3(self, query: dict[str, str], content: _Content) -> _Answer:
        tag = f'"{content.md5.hexdigest()}"'
        if self.command == "DELETE":
            return _Answer(204)
        if "uploads" in query:
            kind, inside = "InitiateMultipartUpload", "<UploadId>autohalf</UploadId>"
        elif "x-amz-copy-source" in self.headers:
            kind, inside = "CopyPart" if "uploadId" in query else "CopyObject", f"<ETag>{tag}</ETag>"
        elif self.command == "POST":
            kind, inside = ("Delete", "") if "delete" in query else ("CompleteMultipartUpload", f"<ETag>{tag}</ETag>")
        else:
            return _Answer(200, headers={"ETag": tag})
        return _Answer(200, f"<{kind}Result>{inside}</{kind}Result>")

    def _as_google(self, path: str, bucket: str, query: dict[str, str], content: _Content) -> _Answer:
        if path.startswith("/batch"):
            part = "--b\r\nContent-Type: application/http\r\nContent-ID: <response-{}>\r\n\r\nHTTP/1.1 200 OK\r\n"
            ids = re.findall(r"(?i)Content-ID: *<([^>]*)>", content.start.decode("latin-1"))
            ids = ids or [""] * content.start.count(b" HTTP/1.1")
            parts = "".join(f"{part.format(id)}Content-Type: application/json\r\n\r\n{{}}\r\n" for id in ids)
            return _Answer(200, f"{parts}--b--\r\n", {"Content-Type": "multipart/mixed; boundary=b"})
        if self.command == "DELETE":
            return _Answer(204)
        stated = re.search(rb'"name": *"([^"]*)"', content.start)
        name = query.get("name") or (stated[1].decode(errors="replace") if stated else unquote(path.split("/")[-1]))
        if query.get("uploadType") == "resumable" and "upload_id" not in query:
            _resumable_uploads[upload := uuid.uuid4().hex] = _Content()
            host, port = address()
            return _Answer(200, headers={"Location": f"http://{host}:{port}{self.path}&upload_id={upload}"})
        total = self.headers.get("Content-Range", "/0").rpartition("/")[2]
        if not total.isdecimal() or content.size < int(total):
            return _Answer(308, headers={"Range": f"bytes=0-{content.size - 1}"})
        stored = content.as_google_object(bucket, name)
        copied = {"done": True, "resource": stored, "objectSize": "0", "totalBytesRewritten": "0"}
        return _Answer(200, json.dumps(copied if "/rewriteTo/" in path else stored))
