"""Tables as the releases that wrote the stored folders had them."""

from tests.support import running


def as_earlier(table):
    """Those releases had no proxies, and called a paused trial running."""
    table = [row | {"status": "running"} if row.get("status") == "paused" else row for row in table]
    return [{name: v for name, v in row.items() if (name, v) != ("proxy", None)} for row in table]


def rows(out, table):
    return as_earlier(running.rows(out, table))
