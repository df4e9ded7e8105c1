"""A script for `wandb agent`, with the sweep file with_wandb.yaml."""

from pathlib import Path

import wandb

with wandb.init(project="descent", config={"lr": 0.01, "steps": 5}) as run:
    position = 1.0
    for epoch in range(run.config.steps):
        position -= wandb.config.lr * 2 * position
        wandb.log({"epoch": epoch, "val/loss": position**2})
    Path(run.dir, "position.txt").write_text(str(position))
