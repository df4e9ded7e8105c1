"""The versions of raytrain and of what it runs on."""

import platform
from functools import cache
from importlib.metadata import version

# The version repeats pyproject.toml's, since a copy that Ray has shipped to a node has no metadata to ask, or
# another release's.
RAYTRAIN_VERSION = "0.2.0"


@cache
def versions() -> dict[str, str]:
    packages = {name: version(name) for name in ("torch", "ray", "numpy")}
    return {"raytrain": RAYTRAIN_VERSION, **packages, "python": platform.python_version()}
