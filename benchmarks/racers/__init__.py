"""The scripts of the race, which know nothing of any tuner, and the space that both sides search for each."""

from dataclasses import dataclass, replace
from typing import NamedTuple


class Range(NamedTuple):
    """It holds whole numbers if its ends are whole. The script's own value is the baseline's."""

    low: float
    high: float
    baseline: float
    log: bool = True


@dataclass(frozen=True)
class Racer:
    words: str
    space: dict[str, Range]
    pattern: str = r"val loss (\S+)"

    @property
    def baseline(self) -> dict[str, float]:
        return {key: each.baseline for key, each in self.space.items()}


_TORCH = Racer(
    "plain_torch.py",
    {
        "lr": Range(1e-4, 1e-1, 1e-3),
        "weight_decay": Range(1e-4, 1.0, 0.01),
        "dropout": Range(0.01, 0.5, 0.1),
        "beta1": Range(0.5, 0.98, 0.9, log=False),
        "beta2": Range(0.9, 0.999, 0.999, log=False),
        "warmup": Range(0.01, 0.5, 0.1),
    },
)
RACERS = {
    "torch": _TORCH,
    "lightning": Racer(
        "with_lightning.py",
        {
            "lr": Range(1e-4, 1.0, 0.01),
            "momentum": Range(0.0, 0.98, 0.9, log=False),
            "weight_decay": Range(1e-6, 0.1, 1e-4),
            "dropout": Range(0.0, 0.8, 0.2, log=False),
            "noise": Range(0.01, 1.0, 0.1),
        },
    ),
    "transformers": Racer(
        "with_transformers.py --output_dir=out --max_steps=400 --eval_strategy=steps --eval_steps=40 "
        "--per_device_train_batch_size=32 --per_device_eval_batch_size=256 --save_strategy=no "
        "--disable_tqdm=true --report_to=none",
        {
            "learning_rate": Range(1e-5, 3e-2, 5e-5),
            "weight_decay": Range(1e-4, 1.0, 1e-4),
            "warmup_steps": Range(1, 200, 1),
            "adam_beta1": Range(0.5, 0.98, 0.9, log=False),
            "adam_beta2": Range(0.9, 0.999, 0.999, log=False),
            "max_grad_norm": Range(0.1, 10.0, 1.0),
        },
        r"'eval_loss': '?([^',]+)",
    ),
    "sklearn": Racer(
        "with_sklearn.py",
        {
            "learning_rate": Range(0.01, 1.0, 0.1),
            "max_leaf_nodes": Range(2, 64, 31),
            "min_samples_leaf": Range(2, 200, 20),
            "l2_regularization": Range(1e-4, 10.0, 1e-3),
            "max_features": Range(0.05, 1.0, 1.0),
        },
    ),
    "long": replace(_TORCH, words="plain_torch.py --epochs=80"),
}
