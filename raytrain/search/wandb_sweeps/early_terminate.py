"""The `early_terminate` of a W&B sweep file, as a scheduler."""

from typing import Any

from raytrain.errors import require
from raytrain.search.schedulers.asha import EarlyTerminate
from raytrain.search.wandb_sweeps.checks import Warn, count, finite, one_of, section

# More evaluations than any run has.
_LAST_RUNG = 10**9
_MAX_RUNGS = 100


def scheduler_for(rule: Any, warn: Warn) -> Any:
    if rule is None:
        return "fifo"
    section(rule, "early_terminate", ["type", "min_iter", "max_iter", "s", "eta", "strict"])
    one_of(rule.get("type"), "early_terminate.type", ["hyperband"])
    eta = finite(rule.get("eta", 3), "early_terminate.eta")
    require(eta > 1, f"early_terminate.eta must be above 1, got {eta}")
    strict = rule.get("strict", True)
    require(isinstance(strict, bool), f"early_terminate.strict must be true or false, got {strict!r}")
    if not strict:
        warn("ignoring early_terminate.strict: trials are compared by their value at a rung, not their best")
    return EarlyTerminate(_rungs(rule, eta, warn), eta)


def _rungs(rule: dict[str, Any], eta: float, warn: Warn) -> list[int]:
    """In evaluations, each of which logs the metric once."""
    given = {k: count(rule[k], f"early_terminate.{k}") for k in ("min_iter", "max_iter", "s") if k in rule}
    is_downward = "max_iter" in given
    needed, idle = ("s", "min_iter") if is_downward else ("min_iter", "s")
    require(needed in given, "early_terminate needs min_iter, or max_iter and s")
    if idle in given:
        warn(f"ignoring early_terminate.{idle}, as W&B does {'with' if is_downward else 'without'} max_iter")
    rung = given["max_iter"] / eta if is_downward else given["min_iter"]
    rungs = set()
    for _ in range(min(given["s"], _MAX_RUNGS) if is_downward else _MAX_RUNGS):
        if 1 <= rung <= _LAST_RUNG:
            rungs.add(int(rung))
        rung = rung / eta if is_downward else rung * float(eta)
    require(rungs, f"early_terminate has no rung from 1 to {_LAST_RUNG:,} with eta: {eta} and {given}")
    return sorted(rungs)
