import numpy as np
import pytest
import torch

from raytrain.data.datasets import take
from raytrain.errors import InputError
from raytrain.families.policy.demonstrations import read_demonstrations
from raytrain.families.policy.family import Policy
from raytrain.model.splits import DatasetCache

LIMITS = {"obs_min": [-1, -1, -8], "obs_max": [1, 1, 8], "action_min": [-2], "action_max": [2]}


def steps(data, key):
    """The step that each value of each item comes from."""
    return (take(data, torch.arange(len(data)))[key][..., 0] * 100).round().int()


def test_chunks_stay_inside_a_trajectory_and_history_repeats_its_start(tiny, save):
    save([4, 2, 3], name="val.npz")
    folder = save(name="train.npz").parent
    splits = Policy.load_data(tiny(f"data.path={folder}", "model.chunk_steps=3", "model.history_steps=3"))
    assert steps(splits["val"], "actions").tolist() == [[0, 1, 2], [1, 2, 3], [6, 7, 8]]
    assert steps(splits["val"], "observations").tolist() == [[0, 0, 0], [0, 0, 1], [6, 6, 6]]
    assert len(splits["train"]) == 4 + 5 + 6 + 7


def test_splits_hold_whole_trajectories_whatever_the_seed(tiny, save):
    path = save([10] * 10)
    one, other = (Policy.load_data(tiny(f"data.path={path}", f"seed={seed}")) for seed in (0, 1))
    parts = [(steps(one[name], "actions") // 10).unique().tolist() for name in ("train", "val", "test")]
    assert [len(part) for part in parts] == [8, 1, 1]
    assert sorted(parts[0] + parts[1] + parts[2]) == list(range(10))
    assert torch.equal(steps(one["val"], "actions"), steps(other["val"], "actions"))


def test_predict_has_one_item_per_row_of_the_kept_trajectories(tiny, save):
    splits = Policy.load_data(tiny(f"data.path={save([5, 2, 6, 7])}", "data.max_trajectories=3"))
    assert steps(splits["predict"], "observations")[:, -1].tolist() == list(range(13))


@pytest.mark.parametrize("dtype", ["f2", ">f4", "f8", "i1"])
def test_any_number_type_and_actions_without_a_column_axis(save, dtype):
    actions = np.array([-1, 0, 1], dtype)
    path = save([3], actions=actions, traj_lengths=np.array([[3]], dtype), rewards=np.zeros(3))
    read = read_demonstrations(path)
    assert (read.actions.tolist(), read.actions.dtype) == ([[-1], [0], [1]], torch.float32)
    assert read.lengths.tolist() == [3]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"traj_lengths": None}, "expected traj_lengths, found states, actions"),
        ({"traj_lengths": [10, 10]}, "expected 20 rows .* found 30 and 30"),
        ({"traj_lengths": [14.5, 15.5]}, "whole step counts"),
        ({"traj_lengths": [31, -1]}, "whole step counts"),
        ({"traj_lengths": [[5, 5], [10, 10]]}, "a list in traj_lengths"),
        ({"traj_lengths": [3] * 10}, r"model.chunk_steps \(4\) steps, found at most 3"),
        ({"traj_lengths": [30]}, "to hold out whole ones, found 1"),
        ({"actions": np.full(30, 2.0)}, r"actions in \[-1, 1\]"),
        ({"states": np.full((30, 3), np.nan)}, "90 NaN"),
        ({"states": np.zeros((0, 3))}, "an empty array"),
        ({"states": np.zeros((5, 6, 3))}, r"found \(5, 6, 3\)"),
        ({"states": np.array([{}] * 30)}, "pickled"),
    ],
)
def test_refusals_name_the_file(tiny, save, changes, message):
    with pytest.raises(InputError, match=f"démo set.npz: .*{message}"):
        Policy.load_data(tiny(f"data.path={save(**changes)}"))


def test_a_folder_needs_train_npz_and_a_matching_val_npz(tiny, save):
    config = tiny(f"data.path={save(name='val.npz', states=np.zeros((30, 2))).parent}")
    with pytest.raises(InputError, match=r"train\.npz: no such file"):
        Policy.load_data(config)
    save(name="train.npz")
    with pytest.raises(InputError, match=r"val\.npz: expected .* \(3, 1\) .* found \(2, 1\)"):
        Policy.load_data(config)


@pytest.mark.parametrize(
    ("env", "limits", "state", "message"),
    [
        ("Pendulum-v1", None, 0, "rollouts need the limits"),
        ("Pendulum-v1", LIMITS, 8, "rollouts need states scaled"),
        ("Pendulum-v1", LIMITS | {"obs_min": [0]}, 0, "expected 3 values in obs_min"),
        ("Pendulum-v1", LIMITS | {"action_min": [3]}, 0, "action_min <= action_max"),
        ("CartPole-v1", LIMITS, 0, "expected 3 observations and 1 real-valued actions"),
        ("Pendulm-v1", LIMITS, 0, "cannot make 'Pendulm-v1'"),
    ],
)
def test_rollouts_that_could_not_be_right_are_refused(tiny, save, env, limits, state, message):
    path = save(states=np.full((30, 3), state))
    if limits:
        np.savez(path.with_name("normalization.npz"), **limits)
    with pytest.raises(InputError, match=message) as refusal:
        Policy.load_data(tiny(f"data.path={path}", f"model.rollout.env={env}"))
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize("named", ["", "train.npz"])
def test_the_fingerprint_follows_the_limits_beside_the_demonstrations(tiny, save, named):
    folder = save(name="train.npz").parent
    config = tiny(f"data.path={folder / named}")
    fingerprints = []
    # The same magnitudes, which the checksum of the items cannot tell apart.
    for obs_max in ([1, 1, 8], [1, 1, 8], [8, 1, 1]):
        np.savez(folder / "normalization.npz", **LIMITS | {"obs_max": obs_max})
        fingerprints.append(DatasetCache().fingerprint(config))
    assert fingerprints[0] == fingerprints[1] != fingerprints[2]
    assert config.data.normalization_path is None
