"""`raytrain.log`. It imports neither torch nor Ray, and also runs under a script's older Python."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from raytrain.errors import require

# In the processes of a swept script, this variable names the file that takes its reports.
REPORTS_VARIABLE = "RAYTRAIN_REPORTS"
_open: list[dict[str, Any]] = []


def log(metrics: Mapping[str, Any], step: "int | None" = None) -> None:
    """Report numbers from a swept script or function, or record them in a family's `forward`.

    Elsewhere this does nothing. In `forward` they are not trained on, and the loop knows the step itself.
    """
    if _open or REPORTS_VARIABLE in os.environ:
        require(isinstance(metrics, Mapping), "raytrain.log takes a dict of numbers by name")
    if _open:
        _open[-1].update(metrics)
    else:
        report(metrics, step)


def report(metrics: Mapping[str, Any], step: Any = None, kind: str = "log") -> None:
    """Append a line for the sweep. Of the processes that `torchrun` starts, only the first does."""
    if (file := os.environ.get(REPORTS_VARIABLE)) and os.environ.get("RANK", "0") == "0":
        line = json.dumps([kind, dict(_numbers(metrics)), _number(step)]) + "\n"
        with open(file, "ab", buffering=0) as reports:  # noqa: PTH123
            reports.write(line.encode())


def _numbers(metrics: Mapping[str, Any], prefix: str = "") -> "Iterator[tuple[str, float | None]]":
    for name, value in metrics.items():
        if isinstance(value, Mapping):
            yield from _numbers(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", _number(value)


def _number(value: Any) -> "float | None":
    try:
        return float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        return None


@contextmanager
def recorded() -> Iterator[dict[str, Any]]:
    """What `log` is given meanwhile."""
    _open.append({})
    try:
        yield _open[-1]
    finally:
        _open.pop()
