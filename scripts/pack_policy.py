"""Record the policy family's embedded data: an expert that swings up and balances a pendulum."""

import gymnasium
import numpy as np

from raytrain.families.policy.chunks import EMBEDDED
from raytrain.families.policy.family import EMBEDDED_ENV
from raytrain.families.policy.normalization import NORMALIZATION_FILE, Normalization, scale

EPISODES = 200
# The swing-up is over by then, and the rest of an episode would only repeat the upright state.
STEPS = 80
MAX_TORQUE = 2.0
GRAVITY_TERM = 15.0
# A higher gain overshoots within one step at top speed, and the torque then flips at every step.
PUMP_GAIN = 0.2


def expert(observation: np.ndarray) -> np.ndarray:
    """Pump energy until the pendulum can just reach the top, then hold it there."""
    cos, sin, speed = observation
    if cos > 0.85:
        torque = -10 * np.arctan2(sin, cos) - 2 * speed
    else:
        missing_energy = GRAVITY_TERM * (1 - cos) - speed**2 / 2
        torque = PUMP_GAIN * missing_energy * speed
    return np.clip([torque], -MAX_TORQUE, MAX_TORQUE).astype(np.float32)


def main() -> None:
    env = gymnasium.make(EMBEDDED_ENV)
    visited, taken = [], []
    for seed in range(EPISODES):
        observation, _ = env.reset(seed=seed)
        for _ in range(STEPS):
            visited.append(observation)
            taken.append(expert(observation))
            observation, *_ = env.step(taken[-1])
    states, actions = np.array(visited), np.array(taken)
    normalization = Normalization(states.min(0), states.max(0), actions.min(0), actions.max(0))
    normalization.write(EMBEDDED / NORMALIZATION_FILE)
    np.savez_compressed(
        EMBEDDED / "train.npz",
        states=scale(states, normalization.obs_min, normalization.obs_max).astype(np.float16),
        actions=scale(actions, normalization.action_min, normalization.action_max).astype(np.float16),
        traj_lengths=np.full(EPISODES, STEPS),
    )


if __name__ == "__main__":
    main()
