"""Post-hoc EMA (Karras et al. 2024, section 3 and appendix C).

An average of the weights is a profile: the share that it gives to each update. Fitting the wanted profile
with those of the kept averages gives the coefficients with which to combine their weights.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from raytrain.config.schema import EmaConfig
from raytrain.errors import InputError, require
from raytrain.state.trial import RAW, set_decay, set_name

POWER_PREFIX = "sigma_rel="
# No profile is wider than the uniform one.
_WIDEST = 12**-0.5
# Neighbouring updates of a longer run are pooled.
_MOST_BINS = 20_000
# A finer fit would only magnify the weights' rounding.
_LEAST_SINGULAR_SHARE = 1e-5


def weight_set_named(text: str) -> str:
    """The name of the raw weights, of a decay such as `0.99`, or of a width such as `sigma_rel=0.1`."""
    if (text := text.lower()) == RAW:
        return RAW
    try:
        value = float(text.removeprefix("ema_").removeprefix(POWER_PREFIX))
    except ValueError:
        raise InputError(
            f"--weights of a run must be raw, a decay such as 0.99, or {POWER_PREFIX}0.1; got '{text}'"
        ) from None
    if text.startswith(POWER_PREFIX):
        require(0 < value < _WIDEST, f"sigma_rel must be above 0 and below {_WIDEST:.4f}, got {value}")
        return f"{POWER_PREFIX}{value!r}"
    require(0 <= value < 1, f"a decay must be at least 0 and below 1, got {value}")
    return set_name(value)


def gamma_of(sigma_rel: float) -> float:
    """Solves sigma_rel^2 = (gamma + 1) / ((gamma + 2)^2 (gamma + 3))."""
    inverse = sigma_rel**-2
    return float(np.roots([1, 7, 16 - inverse, 12 - inverse]).real.max())


class Profiles:
    """The profiles of one run's averages. A decay follows the run's warm-up, start and interval."""

    def __init__(self, ema: EmaConfig, updates: int) -> None:
        self._updates = updates
        numbers = np.arange(1, updates + 1)
        self._is_due = numbers % ema.every_steps == 0
        self._limits = np.array([ema.decay_in_force(1.0, number) for number in numbers.tolist()])

    def of(self, weight_set: str, updates: int) -> np.ndarray:
        """The shares of the initial weights and of each update, in the set as it was after `updates`."""
        if weight_set.startswith(POWER_PREFIX):
            gamma = gamma_of(float(weight_set.removeprefix(POWER_PREFIX)))
            decays = (1 - 1 / np.arange(1, updates + 1)) ** (gamma + 1)
        elif (decay := set_decay(weight_set)) is None:
            decays = np.zeros(updates)
        else:
            decays = np.where(self._is_due, self._limits.clip(max=decay), 1)[:updates]
        # At the end, this share of the average stems from each update and those before it.
        left = np.append(np.cumprod(decays[::-1])[::-1], np.ones(1 + self._updates - updates))
        return np.diff(left, prepend=0)


def width_of(profile: np.ndarray) -> float:
    """The profile's standard deviation, as a share of the run."""
    times = np.linspace(0, 1, len(profile))
    return float(np.sqrt(profile @ (times - profile @ times) ** 2))


@dataclass(frozen=True)
class Fit:
    coefficients: list[float]
    # The residual is the norm of what the fit misses, as a share of the wanted profile's norm.
    residual: float


def fit(wanted: np.ndarray, kept: Iterable[np.ndarray]) -> Fit:
    """A least-squares fit whose coefficients add up to 1."""
    starts = np.arange(0, len(wanted), -(-len(wanted) // _MOST_BINS))
    target, basis = np.add.reduceat(wanted, starts), np.array([np.add.reduceat(p, starts) for p in kept]).T
    coefficients = np.linalg.lstsq(basis, target, rcond=_LEAST_SINGULAR_SHARE)[0]
    require(coefficients.sum() > 0, "none of the kept weights covers the steps of that average")
    coefficients /= coefficients.sum()
    residual = np.linalg.norm(basis @ coefficients - target) / np.linalg.norm(target)
    return Fit(coefficients.tolist(), float(residual))
