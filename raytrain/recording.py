"""`raytrain.log`. It imports neither torch nor Ray."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from raytrain.errors import require

_open: list[dict[str, Any]] = []


def log(metrics: Mapping[str, Any], step: int | None = None) -> None:
    """Record numbers from a family's `forward`, without training on them. Elsewhere this does nothing.

    `step` is accepted as in `wandb.log`. The loop knows its own.
    """
    if _open:
        require(isinstance(metrics, Mapping), "raytrain.log takes a dict of numbers by name")
        _open[-1].update(metrics)


@contextmanager
def recorded() -> Iterator[dict[str, Any]]:
    """What `log` is given meanwhile."""
    _open.append({})
    try:
        yield _open[-1]
    finally:
        _open.pop()
