import shutil

import h5py
import numpy as np
import pytest
import torch

from raytrain.errors import InputError
from raytrain.families.flow import loading
from raytrain.families.flow.netcdf import read_simulation

Y, X = np.indices((12, 20))
U = 100 * Y + X
PACKED = {"dtype": "i2", "scale_factor": 0.5, "add_offset": 7, "_FillValue": -30000}


def written(fields, tmp_path, **encoding):
    fields.to_netcdf(tmp_path / "shot.h5", engine="h5netcdf", encoding={"u_lv2": encoding})
    return tmp_path / "shot.h5"


@pytest.mark.parametrize(
    ("change", "encoding"),
    [
        (lambda fields: fields, {}),
        (lambda fields: fields.transpose(), {}),
        (lambda fields: fields.astype("f8").assign_coords(x_lv2=np.arange(5)), {"zlib": True}),
        (lambda fields: fields, PACKED),
    ],
    ids=["published", "reversed axes", "float64 with coordinates", "packed integers"],
)
def test_patches_are_put_in_their_places(simulation, tmp_path, change, encoding):
    item = read_simulation(written(change(simulation()), tmp_path, **encoding))
    np.testing.assert_array_equal(item["flow2"], [U, -U])
    np.testing.assert_array_equal(item["sdf1"], [U[:6, :10] - 0.5])
    assert {tensor.dtype for tensor in item.values()} == {torch.float32}


def test_plain_hdf5_without_patches(tmp_path):
    with h5py.File(tmp_path / "shot.h5", "w") as file:
        for level in range(3):
            for name in ("SDF", "u", "v"):
                file[f"{name}_lv{level}"] = U[: 3 << level, : 5 << level].astype(">u2")
    np.testing.assert_array_equal(read_simulation(tmp_path / "shot.h5")["flow2"], [U, U])


@pytest.mark.parametrize(
    ("change", "encoding", "message"),
    [
        (lambda f: f.drop_vars("v_lv1"), {}, "expected v_lv1, found"),
        (lambda f: f.assign(u_lv2=f.u_lv2.where(f.u_lv2 != 3)), {}, "u_lv2, found 1 NaN"),
        (lambda f: f.assign(u_lv2=f.u_lv2.where(f.u_lv2 != 3)), PACKED, "u_lv2, found 1 missing"),
        (lambda f: f.isel(x_lv2=slice(4)), {}, r"cover \(12, 20\) cells.* found \(12, 16\)"),
        (lambda f: f.isel(patch_x_lv2=slice(2)), {}, "4 x 4 patches"),
        (lambda f: f.isel(patch_x_lv2=0), {}, r"found shape \(4, 3, 5\)"),
        (lambda f: f.rename(x_lv0="column"), {}, "on dimensions .* found .*column"),
    ],
)
def test_a_bad_file_is_named(simulation, tmp_path, change, encoding, message):
    with pytest.raises(InputError, match=f"shot.h5: .*{message}"):
        read_simulation(written(change(simulation()), tmp_path, **encoding))


def test_netcdf3_is_refused(simulation, tmp_path):
    simulation().to_netcdf(tmp_path / "shot.nc", engine="scipy")
    with pytest.raises(InputError, match=r"shot\.nc: expected an HDF5 or NetCDF-4 file"):
        read_simulation(tmp_path / "shot.nc")


@pytest.mark.parametrize(("limit_bytes", "kind"), [(2**20, "Arrays"), (0, "Files")])
def test_folders_are_read_in_name_order_without_stray_files(folder, monkeypatch, limit_bytes, kind):
    monkeypatch.setattr(loading, "_MAX_SPLIT_BYTES_IN_MEMORY", limit_bytes)
    for name in ("._shot0.h5", "notes.txt"):
        (folder / "train" / name).write_text("no simulation")
    splits = loading.read_folders(folder)
    numbers = {name: [data[i]["flow2"][0, 0, 0] for i in range(len(data))] for name, data in splits.items()}
    assert numbers == {"train": [0, 1], "val": [2, 3], "test": [4]}
    assert type(splits["train"]).__name__ == kind


def test_every_file_is_checked_before_training(folder, simulation):
    written(simulation(rows=4), folder / "test")
    with pytest.raises(InputError, match=r"shot\.h5: expected \(12, 20\) cells .* found \(16, 20\)"):
        loading.read_folders(folder)
    written(simulation().assign(SDF_lv2=simulation().v_lv2), folder / "test")
    with pytest.raises(InputError, match="above 0 in the fluid"):
        loading.read_folders(folder)


def test_folder_refusals(folder):
    with pytest.raises(InputError, match="found a file"):
        loading.read_folders(folder / "val" / "shot0.h5")
    shutil.rmtree(folder / "val")
    with pytest.raises(InputError, match="found test/, train/"):
        loading.read_folders(folder)
    (folder / "val").mkdir()
    with pytest.raises(InputError, match=r"val: expected NetCDF-4 files .* found nothing"):
        loading.read_folders(folder)
