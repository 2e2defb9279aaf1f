"""Names that earlier releases wrote into scripts, with those that are written now. The runtime has both."""

RENAMED = {"later": "async_item", "settled": "sync_items", "queries": "attention_query", "overlapped": "async_copy"}


def current_name(dotted: str) -> str:
    package, _, name = dotted.partition(".")
    return f"{package}.{RENAMED[name]}" if package == "autohalf" and name in RENAMED else dotted
