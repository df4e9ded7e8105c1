"""A scikit-learn function, and the sweep over it."""

from ray import tune

from raytrain import Sweep


def train(params):
    from sklearn.datasets import load_digits
    from sklearn.model_selection import cross_val_score
    from sklearn.svm import SVC

    return cross_val_score(SVC(**params), *load_digits(return_X_y=True), cv=3).mean()


sweep = Sweep(
    function=train,
    space={"C": tune.loguniform(0.1, 100), "gamma": tune.loguniform(1e-5, 1e-2)},
    objective=("accuracy", "max"),
    baseline={},
)
