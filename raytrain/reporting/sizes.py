"""The names, the order and the cost of a sweep's sizes. A size is a proxy's index, or None if full."""

import math
from statistics import median_low

from raytrain.state.spec import proxy_name
from raytrain.state.sweep_state import SweepState
from raytrain.state.trial import Trial


def sizes_of(state: SweepState) -> list[int | None]:
    """The cheapest comes first."""
    return [*range(len(state.spec.proxies)), None]


def size_name(proxy: int | None) -> str:
    """For a table's cell."""
    return "full" if proxy is None else f"proxy {proxy}"


def at_size(state: SweepState, proxy: int | None) -> str:
    """For a sentence."""
    return "at full size" if proxy is None else f"on {proxy_name(state.spec.proxies[proxy])}"


def size_order(trial: Trial) -> float:
    """A list of trials has the full size first, and the cheapest proxy last."""
    return -math.inf if trial.proxy is None else -trial.proxy


def training_seconds(trials: list[Trial]) -> float:
    """The worker time of one whole training, by the trials that have come furthest. 0 if that is unknown."""
    shares = [(trial, min(trial.step / trial.total_steps, 1)) for trial in trials if trial.total_steps]
    furthest = max((share for _, share in shares), default=0)
    # The lower median is taken, since the first trial also pays for a cold start.
    return median_low(
        [trial.worker_seconds / share for trial, share in shares if share == furthest > 0] or [0]
    )
