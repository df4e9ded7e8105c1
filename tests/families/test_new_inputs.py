"""`predict` and `evaluate` on files that the model was not trained on."""

from functools import cache
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch

import raytrain
from raytrain.errors import InputError
from raytrain.families.policy.family import Policy
from raytrain.model import inference
from raytrain.model.build import build_family
from raytrain.model.scoring import score
from tests.model.shortcuts import model_folder
from tests.support.running import load_config

OWN_FAMILY = """
import numpy as np, torch, raytrain

class Own(raytrain.Family):
    objective = ("mse", "min")

    def __init__(self, config, train):
        super().__init__()
        self.net = torch.nn.Linear(1, 1)

    @staticmethod
    def load_data(config):
        x = torch.tensor(np.load(config.data.path)).float()
        return {"train": x[:8], "val": x[8:], "predict": x if "whole" in config.data.path.name else None}

    def forward(self, batch):
        return {"mse": self.net(batch).square().mean()}

    def predict(self, data, rng, out):
        np.save(out / "y.npy", self.net(data))
"""


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    @cache
    def train(name, *overrides):
        out, config = tmp_path_factory.mktemp(name) / "out", Path(__file__).with_name(name) / "tiny.yaml"
        return model_folder(out, load_config(config, overrides))

    return train


def random(*shape):
    return np.random.default_rng(0).random(shape, np.float32)


def predicted(model, path, *overrides):
    out = path.with_name(f"from {path.name}")
    inference.predict(model, [f"data.path={path}", *overrides], out)
    return out


def test_keypoints_of_one_short_clip(trained, tmp_path):
    clip = random(3, 32, 32, 3)
    np.save(tmp_path / "clip.npy", clip)
    found = np.load(predicted(trained("keypoints"), tmp_path / "clip.npy") / "keypoints.npz")["keypoints"]
    expected = raytrain.load(trained("keypoints")).encoder(torch.from_numpy(clip).movedim(-1, 1))
    np.testing.assert_allclose(found, expected.flip(-1).detach()[None], atol=1e-5)


def test_actions_for_states_alone(trained, tmp_path):
    model, states = trained("policy"), random(2, 3)
    np.save(tmp_path / "bare.npy", states)
    np.savez(tmp_path / "full.npz", states=states, actions=random(2, 1), traj_lengths=[2])
    np.savez(tmp_path / "two.npz", states=states, traj_lengths=[1, 1])
    bare, full, two = (
        np.load(predicted(model, tmp_path / name) / "action_chunks.npy")
        for name in ("bare.npy", "full.npz", "two.npz")
    )
    assert bare.shape == (2, 4, 1) and (bare == full).all()
    assert (bare[0] == two[0]).all() and (bare[1] != two[1]).any()

    np.savez(tmp_path / "misnamed.npz", states=states, lengths=[1, 1])
    with pytest.raises(InputError, match="expected traj_lengths, found states, lengths"):
        predicted(model, tmp_path / "misnamed.npz")

    unscaled = np.load(tmp_path / "from bare.npy/action_chunks_unscaled.npy")
    np.testing.assert_allclose(unscaled, 2 * bare, atol=1e-6)


def test_states_in_the_environments_units_are_refused_but_a_stray_one_is_not(trained, tmp_path):
    states = random(200, 3)
    np.save(tmp_path / "unscaled.npy", states * [1, 1, 8])
    with pytest.raises(InputError, match=r"expected states scaled as in training, .* ±1, found up to ±7\.9"):
        predicted(trained("policy"), tmp_path / "unscaled.npy")
    states[0] = 8
    np.save(tmp_path / "stray.npy", states)
    assert len(np.load(predicted(trained("policy"), tmp_path / "stray.npy") / "action_chunks.npy")) == 200


@pytest.mark.parametrize("given", ["cases", "cases/wing.h5"])
def test_flow_around_a_geometry_that_was_never_simulated(trained, tmp_path, given):
    fields = [random(8 << level, 16 << level) - 0.1 for level in range(3)]
    (tmp_path / "cases").mkdir()
    with h5py.File(tmp_path / "cases/wing.h5", "w") as file:
        file.update({f"SDF_lv{level}": field for level, field in enumerate(fields)})
    batch = {f"sdf{level}": torch.from_numpy(field)[None, None] for level, field in enumerate(fields)}
    with h5py.File(predicted(trained("flow"), tmp_path / given) / "wing_Lv2.h5") as file:
        assert set(file) == {"SDF", "u_hat", "v_hat", "x", "y"}
        found = [file["u_hat"][()], file["v_hat"][()]]
    np.testing.assert_allclose(found, raytrain.load(trained("flow")).velocity(batch)[0], atol=1e-5)


def test_a_distance_field_in_other_units_is_refused(trained, tmp_path):
    with h5py.File(tmp_path / "in cells.h5", "w") as file:
        file.update({f"SDF_lv{level}": 32 * random(8 << level, 16 << level) for level in range(3)})
    with pytest.raises(InputError, match="in cells: expected an SDF in the units of training"):
        predicted(trained("flow"), tmp_path / "in cells.h5")


def test_a_new_path_that_would_change_nothing_is_pointed_out(trained, tmp_path, capsys):
    file, held_out = tmp_path / "images.npy", tmp_path / "others.npy"
    np.save(file, random(6, 8, 8))
    np.save(held_out, 1 - random(5, 8, 8))
    model = trained("diffusion", f"data.path={file}", f"data.val_path={held_out}")
    with pytest.raises(InputError, match=r"comes from data\.val_path"):
        inference.evaluate(model, [f"data.path={file}"], "val")
    assert (predicted(model, file) / "samples.npy").is_file()
    assert "data.path does not change what it writes" in capsys.readouterr().err


def test_a_users_family_predicts_on_one_item_and_says_when_it_leaves_some_out(tmp_path, capsys):
    (tmp_path / "own.py").write_text(OWN_FAMILY)
    (tmp_path / "own.yaml").write_text("{family: 'own.py:Own', data: {path: ten.npy}, train: {steps: 1}}")
    for name, count in {"ten": 10, "one": 1, "whole": 1}.items():
        np.save(tmp_path / name, random(count, 1))
    model = model_folder(tmp_path / "model", load_config(tmp_path / "own.yaml"))
    assert len(np.load(predicted(model, tmp_path / "whole.npy") / "y.npy")) == 1
    assert "Warning" not in capsys.readouterr().err
    assert len(np.load(predicted(model, tmp_path / "ten.npy") / "y.npy")) == 2
    assert "only its split 'val' is used" in capsys.readouterr().err
    with pytest.raises(InputError, match="as the split 'predict'"):
        predicted(model, tmp_path / "one.npy")


def test_a_policy_is_not_trained_further_on_data_with_other_limits(trained, tmp_path):
    np.savez(tmp_path / "train.npz", states=random(40, 3), actions=random(40, 1), traj_lengths=[4] * 10)
    limits = {"obs_min": [0] * 3, "obs_max": [1] * 3, "action_min": [-2], "action_max": [2]}
    np.savez(tmp_path / "normalization.npz", **limits)
    overrides = [f"data.path={tmp_path}", f"train.init_from={trained('policy')}"]
    config = load_config(Path(__file__).with_name("policy") / "tiny.yaml", overrides)
    data = Policy.load_data(config)
    with pytest.raises(InputError, match="other limits than this model was trained with"):
        score(build_family(config, data["train"]), data["val"])
