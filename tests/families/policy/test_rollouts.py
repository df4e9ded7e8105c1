import math

import gymnasium
import numpy as np
import pytest

from raytrain.families.policy.normalization import Normalization
from raytrain.families.policy.rollouts import episode_metrics, run_episodes
from raytrain.families.policy.settings import PolicyConfig, RolloutConfig

LIMITS = Normalization(*np.array([[0.0], [10.0], [0.0], [4.0]]))
SETTINGS = PolicyConfig(chunk_steps=3, history_steps=2, rollout=RolloutConfig(episodes=2, executed_steps=2))


class Counter(gymnasium.Env):
    """Shows its step count in one reused array, pays the action, and ends after `seed` steps."""

    observation_space = action_space = gymnasium.spaces.Box(0, 10, (1,))

    def reset(self, seed=None, options=None):
        self.count, self.end = np.zeros(1), seed
        return self.count, {}

    def step(self, action):
        self.count += 1
        return self.count, action[0], self.count[0] == self.end, False, {}


@pytest.fixture(autouse=True)
def counter():
    gymnasium.register("Counter-v0", Counter, max_episode_steps=5)
    yield
    del gymnasium.registry["Counter-v0"]


def test_episodes_see_scaled_histories_and_run_the_start_of_each_chunk():
    seen = []

    def sample(histories):
        seen.append(histories[1, :, 0])
        return np.tile([[-0.5], [0.5], [1.0]], (2, 1, 1))

    assert run_episodes("Counter-v0", SETTINGS, LIMITS, sample, 3) == [[1, 3, 1], [1, 3, 1, 3]]
    np.testing.assert_allclose(seen, [[-1, -1], [-0.8, -0.6]], atol=1e-6)


def test_the_time_limit_ends_an_episode():
    assert run_episodes("Counter-v0", SETTINGS, LIMITS, lambda _: np.zeros((2, 3, 1)), 9) == [[2] * 5] * 2


def test_a_diverged_policy_has_no_return():
    rewards = run_episodes("Counter-v0", SETTINGS, LIMITS, lambda _: np.full((2, 3, 1), np.nan), 3)
    assert math.isnan(episode_metrics(rewards, None)["episode_return"])


def test_success_counts_the_best_step():
    assert episode_metrics([[0, 1, 0], [0.9, 0.9, 0.2]], 1) == {"episode_return": 1.5, "success_rate": 0.5}
