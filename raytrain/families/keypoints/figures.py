"""Pictures of what the autoencoder sees, redraws and tracks. Points are (y, x) from -1 to 1."""

from matplotlib.figure import Figure
from torch import Tensor

from .metrics import pair_errors

_MOST_SITES = 6


def reconstructions(
    frames: Tensor, points: Tensor, sites: Tensor | None, targets: Tensor, images: Tensor
) -> Figure:
    """A column per frame: the input with its keypoints, the target and the reconstruction."""
    figure = Figure(figsize=(1.8 * len(frames) + 0.4, 5.8), layout="constrained")
    rows = figure.subplots(3, len(frames), squeeze=False)
    shown = {"input": frames, "target": targets, "reconstruction": images}
    for row, (label, pictures) in zip(rows, shown.items(), strict=True):
        row[0].set_ylabel(label)
        for axes, picture in zip(row, pictures, strict=True):
            axes.imshow(picture.clamp(0, 1).movedim(0, -1).squeeze(-1).numpy(), cmap="gray", vmin=0, vmax=1)
            # Sites outside the picture must not rescale it.
            axes.set(xticks=[], yticks=[], autoscale_on=False)
    last_pixel = frames.new_tensor(frames.shape[2:]) - 1
    for column, axes in enumerate(rows[0]):
        y, x = ((points[column] + 1) / 2 * last_pixel).T.numpy()
        axes.scatter(x, y, s=22, c=range(len(x)), cmap="turbo", edgecolors="white", linewidths=0.6)
        if sites is not None:
            y, x = ((sites[column] + 1) / 2 * last_pixel).T.numpy()
            axes.scatter(x, y, s=50, c="red", marker="+", linewidths=0.8)
    figure.suptitle("Keypoints (dots)" + ("" if sites is None else " and true positions (crosses)"))
    return figure


def tracking(points: Tensor, sites: Tensor) -> Figure:
    """A column per site: its best keypoint's coordinates against its own, over all frames."""
    sites = sites[:, :_MOST_SITES]
    errors, best = pair_errors(points, sites, "affine").min(1)
    figure = Figure(figsize=(3.4 * len(best), 3.6), layout="constrained")
    for site, axes in enumerate(figure.subplots(1, len(best), squeeze=False)[0]):
        keypoint = int(best[site])
        for axis, label in enumerate("yx"):
            axes.scatter(sites[:, site, axis].numpy(), points[:, keypoint, axis].numpy(), s=5, label=label)
        axes.set(xlabel=f"site {site}", ylabel=f"keypoint {keypoint}")
        axes.set_title(f"affine error {errors[site]:.2g}")
        axes.legend()
    return figure
