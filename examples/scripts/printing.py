"""A script that takes its values from argparse, and prints its scores."""

import argparse
from pathlib import Path

import numpy as np

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=0.001)
parser.add_argument("--epochs", type=int, default=9)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--out_dir", type=Path)
args = parser.parse_args()

data = np.random.default_rng(0)
x = data.normal(size=(600, 20))
y = x @ data.normal(size=20) + 0.5 * data.normal(size=600)
weights, rng = np.zeros(20), np.random.default_rng(args.seed)

for epoch in range(1, args.epochs + 1):
    for rows in rng.permutation(500).reshape(-1, 10):
        weights -= args.lr * x[rows].T @ (x[rows] @ weights - y[rows]) / len(rows)
    print(f"epoch {epoch}: val loss {np.mean((x[500:] @ weights - y[500:]) ** 2):.4f}")
if args.out_dir:
    np.save(args.out_dir / "weights.npy", weights)
