"""Figures of sampled actions and of rollouts."""

import numpy as np
from matplotlib.figure import Figure

_MAX_ACTIONS = 4


def actions_figure(demonstrated: np.ndarray, sampled: np.ndarray) -> Figure:
    """Chunks (steps, chunk, action) from consecutive steps. Those that tile the time axis are drawn."""
    steps, chunk, actions = sampled.shape
    rows = min(actions, _MAX_ACTIONS)
    figure = Figure(figsize=(8, 1.4 + 1.6 * rows), layout="constrained")
    axes = figure.subplots(rows, sharex=True, squeeze=False)[:, 0]
    starts = np.arange(0, steps, chunk)
    for action, ax in enumerate(axes):
        (truth,) = ax.plot(demonstrated[starts, :, action].ravel(), color="0.6", linewidth=2.5)
        lines = ax.plot(starts + np.arange(chunk)[:, None], sampled[starts, :, action].T, ".-", color="C0")
        ax.set(ylabel=f"action {action}, scaled", ylim=(-1.1, 1.1))
    axes[-1].set_xlabel("step")
    figure.legend([truth, lines[0]], ["demonstration", "sampled chunks"], loc="outside upper center", ncols=2)
    return figure


def rollouts_figure(env: str, rewards: list[list[float]]) -> Figure:
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    ax = figure.subplots()
    for episode in rewards:
        ax.plot(episode, linewidth=1)
    ax.set(xlabel="step", ylabel="reward", title=f"{len(rewards)} episodes of {env}")
    return figure
