"""A URI in a config stands for a local copy, whose path follows from the URI and gives it back."""

import os
import re
import tempfile
from pathlib import Path
from urllib.parse import quote, unquote

from raytrain.errors import require

# A password before the host, or a secret among the options. `host:8020/a@b` has neither.
_CREDENTIALS = re.compile(
    r"://[^/]*:(?!\d+/).*@|[?&](sig|\w*(secret|password|token|_key)\w*)=", re.IGNORECASE
)


def refuse_credentials(uri: str) -> None:
    """A URI ends up in stored configs, in Ray's logs, and in the line that says how to resume."""
    require(
        not _CREDENTIALS.search(uri),
        f"found credentials in the {uri.partition(':')[0]}:// address: leave them out, and give them "
        "in the environment, as in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY",
    )


def _home() -> Path:
    return Path(tempfile.gettempdir()) / f"raytrain-{os.getuid()}"


def copies_folder() -> Path:
    """Where this machine keeps its copies of code and data. Only this user can write there."""
    (home := _home()).mkdir(mode=0o700, exist_ok=True)
    if home.lstat().st_uid != os.getuid():
        raise OSError(f"{home} belongs to another user, whose code must not be run")
    return home


def path_for(uri: str) -> Path:
    if uri.startswith("file://"):
        return Path(unquote(uri.removeprefix("file://"))).resolve()
    refuse_credentials(uri)
    address, mark, options = uri.partition("?")
    scheme, _, rest = address.partition("://")
    host, *parts = rest.split("/")
    require(".." not in parts, f"a URI cannot have '..' in it, got {uri}")
    return _home().joinpath("uri", quote(f"{scheme}://{host}{mark}{options}", safe=""), *parts)


def uri_of(path: Path) -> str | None:
    """None for a path that is no copy."""
    if _home() / "uri" not in path.parents:
        return None
    first, *parts = path.relative_to(_home() / "uri").parts
    host, mark, options = unquote(first).partition("?")
    return "/".join([host, *parts]) + mark + options
