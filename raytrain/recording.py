"""`raytrain.log`. It imports neither torch nor Ray, and also runs under a script's older Python."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

# In the processes of a swept script, this variable names the file that takes its reports.
REPORTS_VARIABLE = "RAYTRAIN_REPORTS"
_open: list[dict[str, Any]] = []


def log(metrics: Mapping[str, Any], step: int | None = None) -> None:
    """Report numbers from a swept script or function, or record them in a family's `forward`.

    Elsewhere this does nothing. In `forward` they are not trained on, and the loop knows the step itself.
    """
    if (_open or REPORTS_VARIABLE in os.environ) and not isinstance(metrics, Mapping):
        # That module is slow to import, and needs a newer Python than a script may have.
        from raytrain.errors import InputError

        raise InputError("raytrain.log takes a dict of numbers by name")
    if _open:
        _open[-1].update(metrics)
    else:
        report(metrics, step)


def report(metrics: Mapping[str, Any], step: Any = None, kind: str = "log") -> None:
    """Append a line for the sweep. Of the ranks of a distributed training, only the first does."""
    if (file := os.environ.get(REPORTS_VARIABLE)) and _is_first_rank():
        with open(file, "ab", buffering=0) as reports:  # noqa: PTH123
            reports.write(line_of(metrics, step, kind))


def line_of(metrics: Mapping[str, Any], step: Any = None, kind: str = "log") -> bytes:
    return json.dumps([kind, dict(_numbers(metrics)), _number(step)]).encode() + b"\n"


def _is_first_rank() -> bool:
    """`torchrun` sets RANK, Lightning only LOCAL_RANK, and `torch.multiprocessing.spawn` neither."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank() == 0
    return os.environ.get("RANK", os.environ.get("LOCAL_RANK", "0")) in ("0", "-1")


def _numbers(metrics: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, float | None]]:
    for name, value in metrics.items():
        if isinstance(value, Mapping):
            yield from _numbers(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", _number(value)


def _number(value: Any) -> float | None:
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
