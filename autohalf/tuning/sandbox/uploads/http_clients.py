"""Sends the HTTP requests that write to a server inside the process, which answers in place of the real one.

An answer suits scripts better than an exception: clients do not retry it, and most calls of a webhook ignore it.
"""

import contextlib
import copy
import errno
import functools
import re
from typing import Any
from urllib.parse import urlsplit

from ....common.after_import import after_import, patch, patch_after_import
from . import policy

_REQUEST_HEAD = re.compile(rb"([A-Z]{3,9}) (\S+) HTTP/1\.[01]\r\n")
_HOST_HEADER = re.compile(rb"\r\nhost: *([^\r]+)", re.IGNORECASE)


def divert_writes() -> None:
    # urllib, urllib3, requests, botocore and httplib2 all build on http.client.
    patch_after_import("http.client", "HTTPConnection.putrequest", _start_request)
    for module in ("http.client", "urllib3.connection"):
        patch_after_import(module, "HTTPConnection.request", _request_with_known_body)
    for module in ("httpx", "httpx2"):
        after_import(module, _divert_httpx)
    patch_after_import("aiohttp.connector", "BaseConnector.connect", _connect_aiohttp)
    for name in ("socket.send", "socket.sendall"):
        patch_after_import("socket", name, _send_unless_it_writes)
    for name in ("SSLSocket.send", "SSLSocket.write", "SSLObject.write"):
        patch_after_import("ssl", name, _send_unless_it_writes)


def _stand_in() -> tuple[str, int]:
    from .stand_in_server import address  # most processes never need it

    return address()


def _request_with_known_body(
    request: Any, connection: Any, method: str, url: str, body: Any = None, *args: Any, **kwargs: Any
) -> Any:
    connection.autohalf_body = body
    try:
        return request(connection, method, url, body, *args, **kwargs)
    finally:
        connection.autohalf_body = None


def _start_request(putrequest: Any, connection: Any, method: str, url: str, *args: Any, **kwargs: Any) -> Any:
    import socket

    tunnelled = connection._tunnel_host and (connection._tunnel_host, connection._tunnel_port)
    name, port = tunnelled or (connection.host, connection.port)
    host = f"[{name}]:{port}" if ":" in name else f"{name}:{port}"
    host = urlsplit(url).netloc if url.startswith(("http://", "https://")) else host  # as told to a proxy
    if policy.is_held_back(method, host, url, getattr(connection, "autohalf_body", None)):
        if connection.sock:
            connection.sock.close()
        connection.sock = socket.create_connection(_stand_in())
    return putrequest(connection, method, url, *args, **kwargs)


def _divert_httpx(httpx: Any) -> None:
    def handle(kind: type, send: Any, transport: Any, request: Any) -> Any:
        url = request.url
        body = request.content if hasattr(request, "_content") else None
        if not policy.is_held_back(request.method, url.netloc.decode(), url.raw_path.decode(), body):
            return send(transport, request)
        (host, port), diverted = _stand_in(), copy.copy(request)
        vars(diverted).update(vars(request), url=url.copy_with(scheme="http", host=host, port=port))
        return send(kind(verify=False), diverted)  # one without the script's proxy, which loads no certificates

    for name, method in (("HTTPTransport", "handle_request"), ("AsyncHTTPTransport", "handle_async_request")):
        if kind := getattr(httpx, name, None):
            patch(kind, method, functools.partial(handle, kind))


def _connect_aiohttp(connect: Any, connector: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
    """A connector to a Unix socket ignores the address. Its request is then stopped as it is sent."""
    url = request.url
    body = getattr(request.body, "_value", None)
    if policy.is_held_back(request.method, url.authority.rpartition("@")[2], url.raw_path_qs, body):
        host, port = _stand_in()
        request.url, request.proxy = url.with_scheme("http").with_host(host).with_port(port), None
    return connect(connector, request, *args, **kwargs)


def _send_unless_it_writes(send: Any, connection: Any, data: Any, *args: Any, **kwargs: Any) -> Any:
    """For every other client that is written in Python."""
    start = bytes(data[:8192]) if isinstance(data, bytes | bytearray | memoryview) else b""
    if head := _REQUEST_HEAD.match(start):
        method, target, peer = head[1].decode(), head[2].decode("latin-1"), None
        with contextlib.suppress(AttributeError, OSError):
            peer = connection.getpeername()
        named = _HOST_HEADER.search(start)
        host = named[1].decode("latin-1") if named else peer[0] if isinstance(peer, tuple) else "localhost"
        # Only its body tells whether a GraphQL request writes, and that is checked above.
        if policy.is_held_back(method, host, target, '{"query": ""}') and peer != _stand_in():
            raise PermissionError(errno.EACCES, policy.note_refused_request(method, host, target))
    return send(connection, data, *args, **kwargs)
