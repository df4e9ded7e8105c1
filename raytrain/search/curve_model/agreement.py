"""Whether the scores at each rung have predicted the later ones."""

import numpy as np

from raytrain.search.curve_model.gaussian_process import Observations

# A trial that gains a deviation of the early scores after a rung is expected to reverse this share of pairs.
_RATE_PER_GAIN = 0.1


def reversal_rates(seen: Observations, has_failed: np.ndarray) -> list[float]:
    """For each rung, the share of the pairs of trials that change places after it. Chance gives a half."""
    firsts = np.flatnonzero(np.diff(seen.owners, prepend=-1))
    rungs = np.arange(len(seen.owners)) - firsts[seen.owners]
    # Each trial has a row, with its score at each rung and then its final one.
    table = np.full((len(firsts), rungs.max() + 2), np.nan)
    table[seen.owners, np.where(seen.times == 1, -1, rungs)] = seen.scores
    return [_rate(table[~has_failed, rung:]) for rung in range(table.shape[1] - 1)]


def _rate(table: np.ndarray) -> float:
    """The first column is the rung's. A pair weighs by its gaps, since close trials swap by chance."""
    table = table[~np.isnan(table[:, 0])]
    spread = table[:, 0].std() + 1e-9 if len(table) else 1
    # Before any pair has gone on, a rung is doubted where training on changes more than the values do.
    gains = (table[:, 0] - table[:, -1])[~np.isnan(table[:, -1])]
    expected = min(_RATE_PER_GAIN * (abs(np.median(gains)) / spread if len(gains) else 1), 0.5)
    table = table[~np.isnan(table[:, 1:]).all(axis=1)]
    early, *columns = (column[:, None] - column for column in table.T)
    late = np.zeros_like(early)
    for gaps in columns:
        late = np.where(np.isnan(gaps), late, gaps)
    found = np.maximum(-early * late, 0).sum() / (np.abs(early * late).sum() + 1e-9)
    evidence = np.abs(early[late != 0]).sum() / spread / max(len(table), 1)
    return (found * evidence + expected) / (evidence + 1)
