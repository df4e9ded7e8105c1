"""Mapping a URI in a config to the path of its local copy, and back."""

import os
import re
import tempfile
from pathlib import Path
from urllib.parse import quote, unquote

from raytrain.errors import require

# This pattern finds a password before the host, or a secret in the query. `host:8020/a@b` has neither.
_CREDENTIALS = re.compile(
    r"://[^/]*:(?!\d+/).*@|[?&](sig|\w*(secret|password|token|_key)\w*)=", re.IGNORECASE
)


def refuse_credentials(uri: str) -> None:
    """Credentials are refused, since a URI appears in stored configs, in Ray's logs and on the terminal."""
    require(
        not _CREDENTIALS.search(uri),
        f"found credentials in the {uri.partition(':')[0]}:// address: leave them out, and give them "
        "in the environment, as in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY",
    )


def _cache_root() -> Path:
    """The cache lies in the temporary folder, since a cluster's homes are often shared or read-only."""
    return Path(tempfile.gettempdir()) / f"raytrain-{os.getuid()}"


def copies_folder() -> Path:
    """The folder for this machine's copies of code and data. Only this user can write there."""
    folder = _cache_root()
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise OSError(f"{folder} belongs to another user, whose code must not be run")
    return folder


def path_for(uri: str) -> Path:
    if uri.startswith("file://"):
        return Path(unquote(uri.removeprefix("file://"))).resolve()
    refuse_credentials(uri)
    address, mark, query = uri.partition("?")
    scheme, _, rest = address.partition("://")
    host, *parts = rest.split("/")
    require(".." not in parts, f"a URI cannot have '..' in it, got {uri}")
    return _cache_root().joinpath("uri", quote(f"{scheme}://{host}{mark}{query}", safe=""), *parts)


def uri_of(path: Path) -> str | None:
    """The inverse of `path_for`, or None if `path` is not the copy of a URI."""
    if _cache_root() / "uri" not in path.parents:
        return None
    first, *parts = path.relative_to(_cache_root() / "uri").parts
    host, mark, query = unquote(first).partition("?")
    return "/".join([host, *parts]) + mark + query
