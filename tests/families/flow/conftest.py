from pathlib import Path

import numpy as np
import pytest
import xarray

from tests.support.running import load_config


@pytest.fixture
def tiny():
    return lambda *overrides: load_config(Path(__file__).with_name("tiny.yaml"), overrides)


@pytest.fixture
def simulation():
    """Makes a patched simulation in which u is 100 y + x, v is -u, and the first cell is an obstacle."""

    def make(rows=3, columns=5):
        variables = {}
        for level in range(3):
            patch_y, patch_x, y, x = np.indices((2**level, 2**level, rows, columns))
            u = (100 * (patch_y * rows + y) + patch_x * columns + x).astype("f4")
            dimensions = [f"{name}_lv{level}" for name in ("patch_y", "patch_x", "y", "x")]
            for name, values in {"SDF": u - 0.5, "u": u, "v": -u}.items():
                variables[f"{name}_lv{level}"] = (dimensions, values)
        return xarray.Dataset(variables | {"m": 2})

    return make


@pytest.fixture
def folder(tmp_path, simulation):
    root = tmp_path / "écoulements 2d"
    for number, name in enumerate(["train/shot0", "train/shot1", "val/shot0", "val/shot1", "test/shot0"]):
        path = root / f"{name}.h5"
        path.parent.mkdir(parents=True, exist_ok=True)
        fields = simulation()
        fields.assign(u_lv2=fields.u_lv2 + number).to_netcdf(path, engine="h5netcdf")
    return root
