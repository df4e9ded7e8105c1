"""A script that has its values as constants, and writes its scores to a CSV file."""

import csv
from pathlib import Path

LR = 0.01
MOMENTUM = 0.5
EPOCHS = 9

position, velocity = 1.0, 0.0
with Path("metrics.csv").open("w", newline="", buffering=1) as file:
    table = csv.writer(file)
    table.writerow(["epoch", "loss"])
    for epoch in range(1, EPOCHS + 1):
        velocity = MOMENTUM * velocity - LR * 2 * position
        position += velocity
        table.writerow([epoch, position**2])
