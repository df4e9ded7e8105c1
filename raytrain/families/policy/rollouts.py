"""Running a policy in a gymnasium environment. Episodes advance together and share each sampler call."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np

from raytrain.toolkit import InputError, import_extra, require

from .normalization import Normalization, scale
from .settings import PolicyConfig, RolloutConfig

# A policy maps scaled (B, history, observation) to scaled (B, chunk, action).
Sampler = Callable[[np.ndarray], np.ndarray]


def make_env(name: str, max_steps: int | None) -> Any:
    gymnasium = import_extra("gymnasium", "gym")
    try:
        return gymnasium.make(name, max_episode_steps=max_steps, disable_env_checker=True)
    except (gymnasium.error.Error, ModuleNotFoundError) as error:
        raise InputError(
            f"model.rollout.env: cannot make '{name}': {' '.join(str(error).split())}"
        ) from error


def check_env(name: str, rollout: RolloutConfig, observation_size: int, action_size: int) -> None:
    with make_env(name, rollout.max_steps) as env:
        spaces = " ".join(f"{env.observation_space} and {env.action_space}".split())
        require(
            (env.observation_space.shape, env.action_space.shape) == ((observation_size,), (action_size,))
            and env.action_space.dtype.kind == "f",
            f"model.rollout.env: expected {observation_size} observations and {action_size} real-valued "
            f"actions, as in the demonstrations, but '{name}' has {spaces}",
        )
        require(env.spec.max_episode_steps, f"'{name}' has no time limit: set model.rollout.max_steps")


def run_episodes(
    name: str, settings: PolicyConfig, normalization: Normalization, sample: Sampler, first_seed: int
) -> list[list[float]]:
    """The reward at each step of each episode."""
    rollout = settings.rollout
    with ExitStack() as stack:
        envs = [stack.enter_context(make_env(name, rollout.max_steps)) for _ in range(rollout.episodes)]
        seen = [
            [env.reset(seed=first_seed + i)[0].copy()] * settings.history_steps for i, env in enumerate(envs)
        ]
        rewards: list[list[float]] = [[] for _ in envs]
        running = set(range(len(envs)))
        while running:
            # Finished episodes stay in the batch, so that the others' noise does not depend on them.
            histories = np.array([observations[-settings.history_steps :] for observations in seen])
            scaled = scale(histories, normalization.obs_min, normalization.obs_max)
            chunks = normalization.unscale_actions(sample(scaled))
            if np.isnan(chunks).any():
                return [[math.nan] for _ in envs]
            for episode in sorted(running):
                for action in chunks[episode, : rollout.executed_steps]:
                    observation, reward, terminated, truncated, _ = envs[episode].step(action)
                    seen[episode].append(observation.copy())
                    rewards[episode].append(float(reward))
                    if terminated or truncated:
                        running.remove(episode)
                        break
    return rewards


def episode_metrics(rewards: list[list[float]], success_reward: float | None) -> dict[str, float]:
    metrics = {"episode_return": float(np.mean([sum(episode) for episode in rewards]))}
    if success_reward is not None:
        metrics["success_rate"] = float(np.mean([max(episode) >= success_reward for episode in rewards]))
    return metrics
