"""Reference, prediction and error, side by side."""

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure


def fields_figure(name: str, sdf: np.ndarray, reference: np.ndarray, predicted: np.ndarray) -> Figure:
    """One velocity component of a few simulations, each array (N, H, W). Obstacles are grey."""
    count, height, width = sdf.shape
    figure = Figure(figsize=(9, 1.1 + 3 * count * min(height / width, 1.5)), layout="constrained")
    axes = figure.subplots(count, 3, squeeze=False, subplot_kw={"xticks": [], "yticks": []})
    error = predicted - reference
    limit = np.abs(error[sdf > 0]).max()
    panels = [
        ("reference", reference, "viridis", reference.min(), reference.max()),
        ("prediction", predicted, "viridis", reference.min(), reference.max()),
        ("error", error, "RdBu_r", -limit, limit),
    ]
    for column, (title, fields, colours, low, high) in zip(axes.T, panels, strict=True):
        cmap = colormaps[colours].with_extremes(bad="0.6")
        for ax, field in zip(column, np.ma.masked_where(sdf <= 0, fields), strict=True):
            image = ax.imshow(field, origin="lower", cmap=cmap, vmin=low, vmax=high)
        column[0].set_title(f"{name}, {title}")
        figure.colorbar(image, ax=column, location="bottom", pad=0.02)
    return figure
