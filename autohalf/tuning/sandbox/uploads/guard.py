"""Puts all of it in place in one process."""

import sys
from typing import Any

from ....common.after_import import patch_after_import
from . import http_clients, hub, loggers, policy, processes

_REMOTE_STORES = {"s3": "amazonaws.com", "gs": "storage.googleapis.com", "gcs": "storage.googleapis.com"}


def install() -> None:
    # The mark is on `sys`, because this module may be loaded under two names: see startup/sitecustomize.py.
    if vars(sys).setdefault("_autohalf_upload_guard", mark := object()) is not mark:
        return
    http_clients.divert_writes()
    hub.discard_uploads()
    loggers.switch_off()
    processes.guard_children()
    patch_after_import("smtplib", "SMTP.sendmail", _send_mail)
    # These would send from C or C++.
    patch_after_import("boto3.s3.transfer", "_should_use_crt", lambda *args, **kwargs: False)
    patch_after_import("pyarrow.parquet", "ParquetWriter.__init__", _write_parquet)


def _send_mail(sendmail: Any, connection: Any, *args: Any, **kwargs: Any) -> Any:
    if policy.is_allowed(host := connection._host or "localhost"):
        return sendmail(connection, *args, **kwargs)
    policy.note_refused(f"an email through {host}", host)
    return {}


def _write_parquet(initialise: Any, writer: Any, where: Any, schema: Any, filesystem: Any = None, **kwargs: Any) -> Any:
    """pandas writes to `s3://` and `gs://` this way."""
    host = _REMOTE_STORES.get(getattr(filesystem, "type_name", None) or str(where).partition("://")[0])
    if host and (filesystem or "://" in str(where)) and not policy.is_allowed(host):
        policy.note_discarded("a bucket", host)
        where, filesystem = sys.modules["pyarrow"].MockOutputStream(), None
    return initialise(writer, where, schema, filesystem, **kwargs)
