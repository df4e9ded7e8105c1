"""Gradient boosting on scikit-learn's digits, scored by cross-validation."""

import argparse

import numpy as np
from sklearn.datasets import load_digits
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import log_loss
from sklearn.model_selection import StratifiedKFold

parser = argparse.ArgumentParser()
defaults = {"learning_rate": 0.1, "max_leaf_nodes": 31, "min_samples_leaf": 20}
for name, default in (defaults | {"l2_regularization": 1e-3, "max_features": 1.0}).items():
    parser.add_argument(f"--{name}", type=type(default), default=default)
model = HistGradientBoostingClassifier(max_iter=100, random_state=0, **vars(parser.parse_args()))

x, y = load_digits(return_X_y=True)
losses = []
for fold, (train, val) in enumerate(StratifiedKFold(5, shuffle=True, random_state=0).split(x, y), 1):
    losses.append(log_loss(y[val], model.fit(x[train], y[train]).predict_proba(x[val])))
    print(f"fold {fold}: mean val loss {np.mean(losses):.5f}")
