"""Pictures of point sets, each an array of shape (points, dim)."""

import numpy as np
from matplotlib.figure import Figure

_MAX_HISTOGRAMS = 6


def scatter(sets: dict[str, np.ndarray]) -> Figure:
    """The first two coordinates of each set, side by side on the same axes."""
    figure = Figure(figsize=(4.5 * len(sets), 3.6), layout="constrained")
    panels = figure.subplots(1, len(sets), sharex=True, sharey=True)
    for index, (panel, (name, points)) in enumerate(zip(panels, sets.items(), strict=True)):
        panel.scatter(points[:, 0], points[:, 1], s=5, alpha=0.6, linewidths=0, color=f"C{index}")
        panel.set(title=f"{name} ({len(points)} points)", xlabel="coordinate 1")
    panels[0].set_ylabel("coordinate 2")
    return figure


def marginals(sets: dict[str, np.ndarray]) -> Figure:
    """The sets' histograms, overlaid, for the first few coordinates."""
    pooled = np.concatenate(list(sets.values()))
    count = min(pooled.shape[1], _MAX_HISTOGRAMS)
    figure = Figure(figsize=(max(5, 3.2 * count), 3), layout="constrained")
    for axis, panel in enumerate(figure.subplots(1, count, squeeze=False)[0]):
        edges = np.histogram_bin_edges(pooled[np.isfinite(pooled[:, axis]), axis], bins=30).tolist()
        for name, points in sets.items():
            weights = np.full(len(points), 1 / len(points))
            panel.hist(points[:, axis], edges, weights=weights, histtype="step", label=name)
        panel.set_xlabel(f"coordinate {axis + 1}")
    figure.axes[0].set_ylabel("share of points")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=len(sets))
    return figure
