import h5py
import numpy as np
import pytest
import torch

from raytrain.data.datasets import take
from raytrain.errors import InputError
from raytrain.families.keypoints.family import Keypoints
from raytrain.model.config import config_from

RNG = np.random.default_rng(0)
COLOUR = RNG.integers(0, 256, (8, 7, 11, 14, 3), dtype=np.uint8)
GREY = COLOUR[..., 0]
SITES_XY = RNG.uniform(-1, 1, (8, 7, 2, 2))
CHANNELS_FIRST = np.moveaxis(COLOUR, -1, 2)


def save(path, arrays, **flags):
    if path.suffix == ".npz":
        np.savez(path, **arrays)
        return path
    with h5py.File(path, "w") as file:
        for name, array in arrays.items():
            file.create_dataset(name, data=array, compression="gzip")
        file.attrs.update({f"save/format/{name}": value for name, value in flags.items()})
    return path


def load(path, **data):
    tree = {"family": "keypoints", "train": {"steps": 1}, "data": {"path": str(path)} | data}
    return Keypoints.load_data(config_from(tree))


def assert_holds(splits, frames, sites_xy=None):
    """The last snippet is the end of `frames` (sequences, frames, height, width, channels)."""
    item = splits["predict"][-1]
    expected = torch.tensor(frames[-1, -3:] / 255, dtype=torch.float32).movedim(-1, 1)
    torch.testing.assert_close(item["frames"], expected, atol=1e-3, rtol=0)
    if sites_xy is None:
        assert "sites" not in item
    else:
        np.testing.assert_allclose(item["sites"], sites_xy[-1, -3, :, ::-1], rtol=1e-6)


def with_value(array, value):
    changed = array.astype(float)
    changed.flat[-1] = value
    return changed


@pytest.mark.parametrize("file", ["vidéo 1.npz", "vidéo 1.hdf5"])
@pytest.mark.parametrize(
    "stored",
    [
        COLOUR,
        CHANNELS_FIRST,
        COLOUR / 255,
        (COLOUR / 255).astype(np.float16),
        (COLOUR / 255).astype(">f4"),
        COLOUR.astype(np.float32),
        COLOUR.astype(np.int64),
        COLOUR.astype(np.uint16) * 257,
        np.asfortranarray(COLOUR),
    ],
)
def test_every_type_and_channel_order_gives_the_same_snippets(tmp_path, file, stored):
    names = ("frames", "sites") if file.endswith("npz") else ("images", "keypoints")
    path = save(tmp_path / file, dict(zip(names, (stored, SITES_XY), strict=True)))
    assert_holds(load(path), COLOUR, SITES_XY)


@pytest.mark.parametrize("stored", [GREY, GREY[..., None], GREY[:, :, None]])
def test_grey_video_without_sites(tmp_path, stored):
    np.save(tmp_path / "grey.npy", stored)
    assert_holds(load(tmp_path / "grey.npy"), GREY[..., None])


def test_the_recorders_format_attributes_are_followed(tmp_path):
    arrays = {"images": CHANNELS_FIRST, "keypoints": SITES_XY[..., ::-1]}
    path = save(tmp_path / "a.hdf5", arrays, integer=True, channels_first=True, y_first=True)
    assert_holds(load(path), COLOUR, SITES_XY)


def test_a_lone_site_needs_no_axis_of_its_own(tmp_path):
    path = save(tmp_path / "a.npz", {"frames": COLOUR, "sites": SITES_XY[:, :, 0]})
    assert_holds(load(path), COLOUR, SITES_XY[:, :, :1])


def test_large_hdf5_frames_are_read_from_disk(tmp_path):
    path = save(tmp_path / "a.h5", {"images": 255 - COLOUR})
    splits = load(path, max_memory_gb=0)
    save(path, {"images": COLOUR})
    assert_holds(splits, COLOUR)


def frames_used(split):
    batch = take(split, torch.arange(len(split)))
    places = zip(batch["sequence"].tolist(), batch["start"].tolist(), strict=True)
    return {(sequence, start + offset) for sequence, start in places for offset in range(3)}


@pytest.mark.parametrize("shape", [(8, 7), (56,), (2, 28)])
def test_splits_share_no_frame_and_leave_none_out(tmp_path, shape):
    splits = load(save(tmp_path / "a.npz", {"frames": COLOUR.reshape(*shape, 11, 14, 3)}))
    used = [frames_used(splits[name]) for name in ("train", "val", "test")]
    assert [len(frames) for frames in used] == [28, 14, 14]
    assert set.union(*used) == frames_used(splits["predict"])


def test_the_test_split_can_be_left_out(tmp_path):
    splits = load(save(tmp_path / "a.npz", {"frames": COLOUR}), test_fraction=0)
    assert {name: len(split) for name, split in splits.items()} == {"train": 30, "val": 10, "predict": 40}


@pytest.mark.parametrize("file", ["bad.npz", "bad.hdf5"])
@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"video": COLOUR, "sites": SITES_XY}, "expected an array images or frames, found .*video"),
        ({"frames": COLOUR, "images": COLOUR}, "found both"),
        ({"frames": COLOUR[:0]}, "empty"),
        ({"frames": COLOUR.astype(complex)}, "expected real numbers"),
        ({"frames": COLOUR[:, :2]}, "at least 3 frames"),
        ({"frames": COLOUR[..., :2]}, "1, 3 or 4 channels"),
        ({"frames": GREY[:, :3]}, "which could be"),
        ({"frames": COLOUR[:, :, :8]}, "at least 9x9 pixels"),
        ({"frames": with_value(COLOUR, np.nan)}, "NaN"),
        ({"frames": COLOUR * 0}, "every value equal to 0"),
        ({"frames": COLOUR / 127.5 - 1}, "from -1 to 1"),
        ({"frames": COLOUR / 50}, "from 0 to 5.1"),
        ({"frames": COLOUR, "sites": SITES_XY[:, :6]}, r"shape \(8, 7, sites, 2\), found \(8, 6, 2, 2\)"),
        ({"frames": COLOUR, "sites": with_value(SITES_XY, np.inf)}, "expected finite numbers in sites"),
        ({"frames": COLOUR, "sites": SITES_XY * 5 + 5}, "scale of -1 to 1"),
        ({"frames": COLOUR[:4], "sites": SITES_XY[:4]}, "10 or more three-frame snippets in the val split"),
        ({"frames": COLOUR[0]}, "1 or more three-frame snippets"),
    ],
)
def test_bad_arrays_are_refused(tmp_path, file, arrays, message):
    with pytest.raises(InputError, match=f"{file}: .*{message}"):
        load(save(tmp_path / file, arrays))


@pytest.mark.parametrize(
    ("flags", "message"),
    [({"channels_first": True}, "expected channels first"), ({"y_first": "False"}, "expected a boolean")],
)
def test_attributes_that_cannot_be_followed_are_refused(tmp_path, flags, message):
    with pytest.raises(InputError, match=message):
        load(save(tmp_path / "a.hdf5", {"images": COLOUR, "keypoints": SITES_XY}, **flags))


@pytest.mark.parametrize("file", ["text.npz", "text.hdf5", "text.mp4"])
def test_missing_and_foreign_files_are_refused(tmp_path, file):
    with pytest.raises(InputError, match=f"{file}: .*found nothing"):
        load(tmp_path / file)
    (tmp_path / file).write_text("no arrays here")
    with pytest.raises(InputError, match=f"{file}: expected"):
        load(tmp_path / file)


def test_ragged_sequences_are_refused_rather_than_unpickled(tmp_path):
    ragged = np.array([COLOUR[0], COLOUR[1, :5]], dtype=object)
    with pytest.raises(InputError, match="pickled"):
        load(save(tmp_path / "a.npz", {"frames": ragged}))
