from pathlib import Path

import numpy as np
import pytest

from tests.support.running import load_config


@pytest.fixture
def tiny():
    return lambda *overrides: load_config(Path(__file__).with_name("tiny.yaml"), overrides)


@pytest.fixture
def save(tmp_path):
    """Writes demonstrations in which state and action both count the steps, in hundredths."""

    def save_file(lengths=(6, 7, 8, 9), name="démo set.npz", **changes):
        steps = np.arange(sum(lengths))[:, None] / 100
        arrays = {"states": steps.repeat(3, 1), "actions": steps, "traj_lengths": lengths} | changes
        np.savez(tmp_path / name, **{key: value for key, value in arrays.items() if value is not None})
        return tmp_path / name

    return save_file
