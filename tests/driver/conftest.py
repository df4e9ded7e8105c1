import shutil

import numpy as np
import pytest

from tests.support.running import TOY


@pytest.fixture
def project(tmp_path):
    """A copy of the toy family with a data file, free to edit."""
    folder = tmp_path / "project"
    folder.mkdir()
    shutil.copy(TOY.with_suffix(".py"), folder)
    (folder / "toy.yaml").write_text(TOY.read_text() + "data: {path: x.npy}\n")
    np.save(folder / "x.npy", np.random.default_rng(0).normal(size=(92, 3)))
    return folder
