import re
import shutil

import h5py
import nibabel
import numpy as np
import pytest
from PIL import Image

from raytrain.errors import InputError

RANDOM = np.random.default_rng(0)
GREY = RANDOM.integers(0, 128, (5, 6, 7))
COLOUR = RANDOM.integers(0, 128, (5, 3, 6, 7))
COMPLEX = GREY + 1j * GREY[::-1]
PAIRS = np.stack([COMPLEX.real, COMPLEX.imag], axis=1)


@pytest.fixture
def read(load, folder):
    """Every image of a path as one array, with a copy of the path to validate on."""

    def images(path, *overrides):
        copy = folder.parent / "copy" / path.name
        copy.parent.mkdir(exist_ok=True)
        if path.is_dir():
            shutil.copytree(path, copy)
        else:
            shutil.copy(path, copy)
        return np.stack([item["image"] for item in load(path, f"data.val_path={copy}", *overrides)["train"]])

    return images


@pytest.fixture
def refused(load):
    def check(path, message, *overrides):
        with pytest.raises(InputError, match=re.escape(message)) as error:
            load(path, *overrides)
        assert path.stem in str(error.value)
        assert "\n" not in str(error.value)

    return check


def assert_close(found, expected):
    assert found.shape == expected.shape
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


def scaled(volume, norm=None):
    return volume * 2 * np.sqrt(volume[:, 0].size) / (norm or np.linalg.norm(volume))


def save_hdf5(path, **arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)
    return path


@pytest.mark.parametrize(
    ("saved", "expected"),
    [
        *((GREY.astype(dtype), GREY[:, None]) for dtype in ("u1", "i1", ">i2", "u8", "f2", "f8")),
        (GREY > 60, GREY[:, None] > 60),
        (np.asfortranarray(GREY), GREY[:, None]),
        (GREY[..., None], GREY[:, None]),
        (COLOUR, COLOUR),
        (COLOUR.transpose(0, 2, 3, 1), COLOUR),
        (COMPLEX, PAIRS),
        (GREY[0], GREY[:1, None]),
    ],
)
def test_arrays_of_any_type_and_clear_layout(read, folder, saved, expected):
    np.save(folder / "a.npy", saved)
    np.savez_compressed(folder / "a.npz", saved, labels=np.arange(5))
    assert_close(read(folder / "a.npy"), expected)
    if saved.ndim > 2:
        assert_close(read(folder / "a.npz"), expected)


def test_settings_resolve_what_is_ambiguous(read, refused, folder):
    images = COLOUR[..., :4]
    np.savez(path := folder / "a.npz", images=images, masks=GREY)
    refused(path, "data.key to name it, found images (5, 3, 6, 4), masks (5, 6, 7)")
    refused(path, "expected scans, found images, masks", "data.key=scans")
    refused(path, "set data.channels_last", "data.key=images")
    assert_close(read(path, "data.key=images", "data.channels_last=false"), images)
    assert_close(read(path, "data.key=images", "data.channels_last=true"), images.transpose(0, 3, 1, 2))


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (np.where(GREY[1, 2, 3] == GREY, np.nan, GREY), "NaN or infinite"),
        (GREY * 1e60, "NaN or infinite"),
        (GREY[:0], "found shape (0, 6, 7)"),
        (GREY[:3], "one clear channel axis"),
        (GREY[:2, None], "at least 3 images"),
        (GREY * 0, "only blank ones"),
        (GREY.astype(str), "expected real numbers"),
        (GREY.astype(object), "pickled Python objects"),
        (np.ones((10, 784)), "save them as (N, H, W)"),
        (COLOUR[None], "found shape (1, 5, 3, 6, 7)"),
        (COLOUR * 1j, "complex images to have one channel"),
    ],
)
def test_bad_arrays_are_refused(refused, folder, saved, message):
    np.save(folder / "scans.npy", saved)
    refused(folder / "scans.npy", message)


@pytest.mark.parametrize("content", [b"", b"not what the name says" * 30])
@pytest.mark.parametrize("suffix", ["npy", "npz", "h5", "nii", "nii.gz", "png", "pt"])
def test_broken_files_are_refused(refused, folder, suffix, content):
    (path := folder / f"scans.{suffix}").write_bytes(content)
    refused(path, "expected")


def test_bad_folders_are_refused(refused, folder):
    refused(folder / "absent", "no such file")
    refused(folder, "found no such files")
    np.save(folder / "a.npy", GREY)
    np.save(folder / "b.npy", COMPLEX)
    refused(folder, "expected 2 channels as in b.npy, found 1")
    Image.new("L", (7, 6)).save(folder / "c.png")
    refused(folder, "files of one kind")


@pytest.mark.parametrize(
    ("key", "saved", "expected"),
    [
        ("reconstruction_rss", GREY.astype("f4"), GREY[:, None]),
        ("reconstruction_mvue", COMPLEX.astype("c8"), PAIRS),
        ("reconstruction_mvue", PAIRS.transpose(0, 2, 3, 1), PAIRS),
    ],
)
def test_stored_reconstructions_are_scaled_by_the_norm_of_kspace(read, folder, key, saved, expected):
    kspace = np.full((5, 2, 9, 8), 3 + 4j, "c8")
    path = save_hdf5(folder / "a.h5", **{key: saved}, kspace=kspace, ismrmrd_header="<xml/>")
    assert_close(read(path), scaled(expected, np.linalg.norm(kspace)))
    assert_close(read(save_hdf5(path, **{key: saved})), scaled(expected))


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1), (1, 0, 2, 3)])
def test_coil_combination_recovers_the_complex_image(read, folder, order):
    maps = COLOUR + 1 + 1j * COLOUR[::-1]
    maps /= np.linalg.norm(maps, axis=1, keepdims=True)
    axes = (2, 3)
    kspace = np.fft.fftshift(np.fft.fft2(np.fft.ifftshift(maps * COMPLEX[:, None], axes), norm="ortho"), axes)
    save_hdf5(folder / "a_sensmap.h5", sens_maps=maps.transpose(order))
    path = save_hdf5(folder / "a.h5", kspace=kspace)
    assert_close(read(path, f"data.sensitivity_path={folder}"), scaled(PAIRS))


def test_bad_hdf5_volumes_are_refused(refused, folder):
    path, combine = folder / "knee.h5", f"data.sensitivity_path={folder}"
    refused(save_hdf5(path, reconstruction_rss=GREY[0]), "found shape (6, 7)")
    refused(save_hdf5(path, reconstruction_rss=GREY * 0), "only zeros")
    refused(save_hdf5(path, reconstruction_rss=GREY, kspace=COMPLEX * np.nan), "slice 0 of kspace")
    refused(save_hdf5(path, kspace=COLOUR * 1j), "data.sensitivity_path to combine kspace, found kspace")
    refused(path, "knee_sensmap.h5, found no such file", combine)
    save_hdf5(folder / "knee_sensmap.h5", sens_maps=COMPLEX)
    refused(path, "to match kspace (5, 3, 6, 7)", combine)
    save_hdf5(folder / "knee_sensmap.h5", sens_maps=np.ones((5, 6, 6, 6), "c8"))
    refused(save_hdf5(path, kspace=np.ones((5, 6, 6, 6), "c8")), "one clear coil axis", combine)


@pytest.mark.parametrize("suffix", ["nii", "nii.gz"])
@pytest.mark.parametrize("axes", ["RAS", "LPI", "PIR", "SLA"])
def test_nifti_gives_the_same_axial_slices_however_it_is_oriented(read, folder, axes, suffix):
    padded = np.pad(GREY, ((2, 1), (0, 0), (0, 0))).astype("i2")
    upright = nibabel.Nifti1Image(padded[:, ::-1].transpose(2, 1, 0)[..., None], np.eye(4))
    orient = nibabel.orientations
    turn = orient.ornt_transform(orient.axcodes2ornt("RAS"), orient.axcodes2ornt(axes))
    nibabel.save(upright.as_reoriented(turn), path := folder / f"a.{suffix}")
    assert_close(read(path), scaled(GREY[:, None]))


def test_nifti_slope_and_intercept_apply(read, folder):
    image = nibabel.Nifti1Image(GREY[:, ::-1].T.astype("u1"), np.eye(4))
    image.header.set_slope_inter(2, 10)
    nibabel.save(image, folder / "a.nii")
    assert_close(read(folder / "a.nii"), scaled(2 * GREY[:, None] + 10))


def test_bad_nifti_volumes_are_refused(refused, folder):
    path = folder / "brain.nii"
    for voxels, message in [
        (COLOUR[..., None].repeat(2, -1), "a 3-D volume or a series"),
        (GREY * np.nan, "NaN"),
        (GREY * 0, "only zeros"),
    ]:
        nibabel.save(nibabel.Nifti1Image(voxels.astype("f4"), np.eye(4)), path)
        refused(path, message)
    path.write_bytes(path.read_bytes()[:-100])
    refused(path, "expected a NIfTI file")


def test_pictures_of_mixed_modes_share_one_scale(read, folder):
    grey, colour = GREY[0].astype("u1"), COLOUR[0].astype("u1")
    picture = Image.fromarray(colour.transpose(1, 2, 0))
    picture.save(folder / "0.PNG")
    picture.convert("RGBA").save(folder / "1.png")
    turned = Image.Exif()
    turned[0x0112] = 6
    picture.rotate(90, expand=True).save(folder / "2.png", exif=turned)
    Image.fromarray(grey).save(folder / "3.bmp")
    Image.fromarray(grey).convert("P").save(folder / "4.png")
    Image.fromarray(grey.astype("u2") * 257).save(folder / "5.png")
    Image.fromarray(grey.astype("u2") * 257).save(folder / "6.tif")
    (folder / "notes.txt").write_text("not an image")
    assert_close(read(folder), np.stack([colour] * 3 + [[grey] * 3] * 4) / 255)


def test_a_picture_with_several_frames_is_refused(refused, folder):
    first, *rest = map(Image.fromarray, GREY.astype("u1"))
    first.save(folder / "stack.tif", save_all=True, append_images=rest)
    refused(folder / "stack.tif", "found 5 frames")
