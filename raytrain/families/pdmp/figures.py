"""Pictures of point sets, each an array of shape (points, dim)."""

from pathlib import Path

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

_MAX_HISTOGRAMS = 6
_FRAME_MS, _PAUSE_MS = 120, 1200


def scatter(sets: dict[str, np.ndarray]) -> Figure:
    """The first two coordinates of each set, side by side on the same axes."""
    figure = Figure(figsize=(4.5 * len(sets), 3.6), layout="constrained")
    panels = figure.subplots(1, len(sets), sharex=True, sharey=True)
    for index, (panel, (name, points)) in enumerate(zip(panels, sets.items(), strict=True)):
        panel.scatter(points[:, 0], points[:, 1], s=5, alpha=0.6, linewidths=0, color=f"C{index}")
        panel.set(title=f"{name} ({len(points)} points)", xlabel="coordinate 1")
    panels[0].set_ylabel("coordinate 2")
    return figure


def write_animation(path: Path, panels: dict[str, np.ndarray], times: list[list[float]]) -> None:
    """A GIF of the first two coordinates. Each panel has the shape (frames, points, dim)."""
    figure = Figure(figsize=(7, 3.7), dpi=80, layout="constrained")
    # Points of one coordinate are spread out in the order of their rows.
    rows = {
        name: np.broadcast_to(np.linspace(-1, 1, f.shape[1])[:, None], (*f.shape[:2], 1))
        for name, f in panels.items()
    }
    planes = {name: np.concatenate([frames, rows[name]], axis=2)[..., :2] for name, frames in panels.items()}
    low, high = np.nanquantile(
        np.concatenate([p.reshape(-1, 2) for p in planes.values()]), [0.001, 0.999], axis=0
    )
    dots = []
    for number, panel in enumerate(figure.subplots(1, len(planes))):
        panel.set(xlim=(low[0], high[0]), ylim=(low[1], high[1]))
        dots.append(panel.scatter([], [], s=3, alpha=0.6, linewidths=0, color=f"C{number}"))
    canvas, pictures = FigureCanvasAgg(figure), []
    for frame in range(len(times[0])):
        for panel, drawn, name, own in zip(figure.axes, dots, planes, times, strict=True):
            drawn.set_offsets(planes[name][frame])
            panel.set_title(f"{name}: t = {own[frame]:.2f}")
        canvas.draw()
        figure.set_layout_engine("none")
        pictures.append(Image.fromarray(np.array(canvas.buffer_rgba())).convert("RGB"))
    durations = [_PAUSE_MS, *[_FRAME_MS] * (len(pictures) - 2), _PAUSE_MS]
    pictures[0].save(path, save_all=True, append_images=pictures[1:], duration=durations, loop=0)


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
